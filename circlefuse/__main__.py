from circlefuse.cli.main import main

main()
