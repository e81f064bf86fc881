from jaxmem.cli.main import main

main()
