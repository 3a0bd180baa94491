from apufleet_agent.main import main

main()
