from apufleet_collector.main import main

main(prog_name="apufleet-collector")
