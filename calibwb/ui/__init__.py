"""The Streamlit dashboard, one file per page."""
