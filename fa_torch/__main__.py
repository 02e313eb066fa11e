from fa_torch.cli import main

main()
