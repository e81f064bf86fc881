"""PDF, Word and HTML files as Markdown. Each library is imported when it is needed."""

import io
import logging
import re
import zipfile
from copy import copy
from pathlib import Path
from typing import Any

from jaxmem.data.files import decode
from jaxmem.errors import InputError, require

_UNPACKED_MEGABYTES = 200  # of a Word file's XML


def _spell_out(page: Any) -> None:
    """Keeps what Markdown has no mark for: ticks, powers, merged cells and the heads of rows."""
    for box in page.select("input[type=checkbox]"):
        box.replace_with("[x] " if box.has_attr("checked") else "[ ] ")
    for power in page.find_all("sup", string=re.compile(r"^[-−]?\d+$")):
        power.insert(0, "^")
    for table in page.find_all("table"):
        spanning: dict[int, tuple[int, Any]] = {}  # by column, a cell and the row that ends it
        for number, row in enumerate(rows := table.find_all("tr")):
            cells = row.find_all(["td", "th"], recursive=False)
            for column, (end, cell) in sorted(spanning.items()):
                cells[column:column] = [copy(cell)] * (number < end)
            for column, cell in enumerate(cells):
                if (span := cell.attrs.pop("rowspan", "")).isdecimal():
                    spanning[column] = number + int(span[:6]), cell
                row.append(cell)
        names = [cell.name for cell in rows[0].find_all(True, recursive=False)] if rows else []
        if names[:2] == ["th", "td"]:
            rows[0].insert_before(header := page.new_tag("tr"))
            header.extend([page.new_tag("th") for _ in names])


def _markdown(path: Path, html: str) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    try:
        _spell_out(page := BeautifulSoup(html, "html.parser"))
        return MarkdownConverter(
            heading_style="atx",
            bullets="-",
            wrap=True,  # with no width, so that only a <br> breaks a line
            wrap_width=None,
            strip=["img", "b", "strong", "i", "em"],
            table_infer_header=True,
            escape_asterisks=False,
            escape_underscores=False,
        ).convert_soup(page)
    except RecursionError:
        raise InputError(f"{path}: its elements are nested too deeply to read.") from None


def from_html(path: Path, data: bytes) -> str:
    return _markdown(path, decode(path, data))


def from_docx(path: Path, data: bytes) -> str:
    import mammoth

    try:
        parts = zipfile.ZipFile(io.BytesIO(data)).infolist()
        size = sum(part.file_size for part in parts if part.filename.endswith((".xml", ".rels")))
        require(
            size <= _UNPACKED_MEGABYTES * 10**6,
            f"{path} unpacks to more than the limit of {_UNPACKED_MEGABYTES} MB. Split it.",
        )
        html = mammoth.convert_to_html(
            io.BytesIO(data), convert_image=lambda _: [], style_map="p.Title => h1:fresh"
        ).value
    except InputError:
        raise
    except Exception as error:  # mammoth lets through whatever zipfile and its XML parser raise
        raise InputError(f"{path} is damaged, encrypted, or not a Word document.") from error
    return _markdown(path, html)


def from_pdf(path: Path, data: bytes) -> str:
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(data) as pdf:
            pages = [page.get_textpage().get_text_bounded().strip() for page in pdf]
    except pypdfium2.PdfiumError as error:
        locked = "password" in str(error).lower()
        cause = "encrypted. Save a copy with no password" if locked else "damaged, or not a PDF"
        raise InputError(f"{path} is {cause}.") from error
    require(any(pages), f"{path} has no text. If it is a scan, run it through OCR first.")
    if blank := [str(number) for number, text in enumerate(pages, 1) if not text]:
        logging.getLogger(__name__).warning("%s has no text on page %s.", path, ", ".join(blank))
    # PDFium puts a control character for a hyphen that broke a word at the end of a line.
    return "\n\n".join(pages).replace("\r\n", "\n").translate(dict.fromkeys([0x02, 0xFFFE]))
