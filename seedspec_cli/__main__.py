from seedspec_cli.app import main

main()
