"""Start the dashboard on the loopback address, with no outgoing connection."""

import importlib
from pathlib import Path

from streamlit import net_util

# .streamlit/config.toml sets the same for `streamlit run app.py`.
STREAMLIT_OPTIONS = {
    "server.address": ["127.0.0.1"],
    "server.allowedHosts": ["127.0.0.1", "localhost"],
    "server.showEmailPrompt": ["false"],
    "server.fileWatcherType": ["none"],
    "server.maxUploadSize": ["2048"],
    "browser.gatherUsageStats": ["false"],
    "client.toolbarMode": ["viewer"],
    # A table's built-in CSV export would not escape formulas; each table has a download that does.
    "client.disableDataExport": ["true"],
    "theme.light.primaryColor": ["#2a6fb0"],
    "theme.dark.primaryColor": ["#3b82c4"],
}


def disable_address_lookups() -> None:
    """Stop Streamlit's lookup of this machine's public address on a cross-origin request. No option does so."""
    vars(net_util).update(get_external_ip=lambda: None, get_internal_ip=lambda: None)


def serve_dashboard(study: str, port: int) -> None:
    from streamlit.web import cli

    disable_address_lookups()
    # Loaded now, so that the first page need not wait for them.
    for module in ("calibwb.ui.app", "scipy.special"):
        importlib.import_module(module)
    flags = [f"--{name}={value}" for name, values in STREAMLIT_OPTIONS.items() for value in values]
    cli.main(
        ["run", str(Path(__file__).with_name("main.py")), *flags, f"--server.port={port}", "--", study],
        prog_name="streamlit",
    )
