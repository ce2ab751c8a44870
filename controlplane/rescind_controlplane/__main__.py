from rescind_controlplane.cli import main

main()
