from apufleet_cli.main import main

main(prog_name="apufleet")
