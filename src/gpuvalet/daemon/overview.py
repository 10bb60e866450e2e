from gpuvalet.model.overview import Overview
from gpuvalet.settings.home import Home


def read_overview(home: Home) -> Overview:
    return Overview()
