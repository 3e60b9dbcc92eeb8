from halluscope.cli.commands import main

main()
