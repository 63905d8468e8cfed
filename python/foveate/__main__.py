from foveate._cli import main

main()
