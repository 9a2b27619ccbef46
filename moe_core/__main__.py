from moe_core.cli import main

main()
