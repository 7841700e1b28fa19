"""streamlit run app.py -- STUDY"""

if __name__ == "__main__":
    from calibwb.ui.app import main

    main()
