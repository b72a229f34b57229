"""Fill in the console's forms as a person with a browser would."""

from dataclasses import dataclass, field
from html.parser import HTMLParser


@dataclass
class Form:
    address: str
    fields: dict = field(default_factory=dict)
    # The addresses to which its other buttons send it.
    others: list = field(default_factory=list)

    def send(self, client, **more):
        return client.post(self.address, self.fields | more, follow=True)


class _Reader(HTMLParser):
    def __init__(self, address):
        super().__init__()
        self.address, self.forms, self.textarea = address, [], None

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "form":
            self.forms.append(Form(given.get("action") or self.address))
        if not self.forms:
            return
        form, name = self.forms[-1], given.get("name")
        if tag == "button" and "formaction" in given:
            form.others.append(given["formaction"])
        elif tag == "textarea":
            self.textarea = name
            form.fields[name] = "because" if "required" in given else ""
        elif tag == "select":
            self.select = name
        elif tag == "option" and "selected" in given:
            form.fields[self.select] = given["value"]
        elif tag == "input" and name:
            is_choice = given.get("type") in ("radio", "checkbox")
            if not is_choice or "checked" in given:
                form.fields[name] = given.get("value", "")
            elif "required" in given:
                form.fields.setdefault(name, given["value"])

    def handle_data(self, text):
        if self.textarea and text.strip():
            self.forms[-1].fields[self.textarea] = text.removeprefix("\n")

    def handle_endtag(self, tag):
        self.textarea = None


def address_of(page):
    return page.wsgi_request.get_full_path()


def form_on(page, path):
    """Return the form that goes to this path, with what it requires filled in, or None."""
    reader = _Reader(address_of(page))
    reader.feed(page.text)
    for form in reader.forms:
        for address in form.address, *form.others:
            if address.partition("?")[0] == path.partition("?")[0]:
                return Form(address, form.fields)
    return None


def told(page):
    return " ".join(str(message) for message in page.context["messages"])
