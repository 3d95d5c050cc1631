"""A run as one HTML file that needs no network."""

from circlefuse.report.page.document import render_page

__all__ = ["render_page"]
