from stream_dm.cli.app import main

main()
