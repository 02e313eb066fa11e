"""One self-contained HTML page."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fa_torch.report.elements import Page, TextTable
from fa_torch.report.plots import draw
from fa_torch.storage.files import replacing, write_text


def write_page(page: Page, path: Path) -> dict[str, bytes]:
    pictures = {element.name: draw(element) for element in page.exhibits if not isinstance(element, TextTable)}
    pages = Environment(loader=PackageLoader("fa_torch.report", ""), autoescape=True, undefined=StrictUndefined)
    encoded = {name: b64encode(png).decode() for name, png in pictures.items()}
    write_text(path, pages.get_template("page.html").render(page=page, pictures=encoded))
    return pictures


def write_report(page: Page, folder: Path) -> dict[str, bytes]:
    """Write the page, and each of its figures as a file. Returns those figures."""
    pictures = write_page(page, folder / "report.html")
    for name, png in pictures.items():
        with replacing(folder / "figures" / f"{Path(name).name}.png") as draft:
            draft.write_bytes(png)
    return pictures
