"""The script that `calibwb dashboard` runs. Worker processes import it too, so it imports nothing at module level."""

if __name__ == "__main__":
    from calibwb.ui.app import main

    main()
