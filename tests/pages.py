import re
from html.parser import HTMLParser


def assert_works_offline(page, images):
    """Every address on the whole page, in markup or in styles, must be the data itself."""
    addresses = []

    class Collector(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag not in ("script", "link", "iframe", "object")
            addresses.extend(v for name, v in attributes if name in ("src", "href", "srcset"))

    Collector().feed(page)
    assert [address[:22] for address in addresses] == ["data:image/png;base64,"] * images
    assert not re.search(r"https?:|url\(|@import", re.sub(r'base64,[^"]*', "", page))
