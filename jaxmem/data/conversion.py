"""PDF, Word and HTML files as Markdown. Each library is imported when it is needed."""

import io
import logging
import zipfile
from pathlib import Path

from jaxmem.data.files import decode
from jaxmem.errors import InputError, require

_UNPACKED_MEGABYTES = 200  # of a Word file's XML


def _markdown(path: Path, html: str) -> str:
    from markdownify import markdownify

    try:
        return markdownify(
            html,
            heading_style="atx",
            bullets="-",
            wrap=True,  # with no width, so that only a <br> breaks a line
            wrap_width=None,
            strip=["img", "b", "strong", "i", "em"],
            table_infer_header=True,
            escape_asterisks=False,
            escape_underscores=False,
        )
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
