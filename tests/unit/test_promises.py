"""What users may rely on: public names, routes, options and stored files. And that the manual names them."""

import inspect
import re
from dataclasses import is_dataclass
from types import SimpleNamespace

import typer

import gpumuster as gm
from gpumuster._cli import app
from gpumuster._cluster import Terms
from gpumuster_core.config.settings import Settings
from gpumuster_service.api.app import create_app
from support.programs import ROOT

SAMPLES = ROOT / "tests" / "samples"


def arguments(name, function):
    """One line for each, with its place if it may be passed by place."""
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else f"{place}:"
        if parameter.name != "self":
            yield f"{name}({where}{parameter.name}{'' if parameter.default is parameter.empty else '='})"


def python_names():
    for name in gm.__all__:
        thing = getattr(gm, name)
        if inspect.isfunction(thing):
            yield from arguments(f"gm.{name}", thing)
            continue
        yield f"gm.{name}"
        if issubclass(thing, Exception):
            yield from (f"gm.{name} is {parent.__name__}" for parent in thing.__mro__[1:-3])
            continue
        set_in_init = (
            [] if is_dataclass(thing) else re.findall(r"self\.([a-z]\w*)[ :]", inspect.getsource(thing.__init__))
        )
        for member in {*dir(thing), *getattr(thing, "__dataclass_fields__", ()), *set_in_init}:
            if not member.startswith("_"):
                found, full = getattr(thing, member, None), f"gm.{name}.{member}"
                yield from arguments(full, found) if inspect.isfunction(found) else [full]
    yield from (f"gm.Cluster.group({term}=)" for term in Terms.__annotations__)


OPTIONAL_PARTS = ("nn", "optim", "pyg", "torchrl")


def own_members(kind):
    """Those that a class has not inherited from torch or PyG."""
    for parent in kind.__mro__:
        if parent.__module__.startswith("gpumuster"):
            source = inspect.getsource(parent.__init__) if "__init__" in vars(parent) else ""
            yield from (
                name for name in [*vars(parent), *re.findall(r"self\.(\w+)(?: =|,|:)", source)] if name[0] != "_"
            )


def optional_names():
    for part in OPTIONAL_PARTS:
        for name in getattr(gm, part).__all__:
            thing, full = getattr(getattr(gm, part), name), f"gm.{part}.{name}"
            yield from arguments(full, thing)
            for member in own_members(thing) if inspect.isclass(thing) else ():
                found = getattr(thing, member, None)
                yield from arguments(f"{full}.{member}", found) if callable(found) else [f"{full}.{member}"]


def routes():
    document = create_app(SimpleNamespace(settings=Settings()), None, "token")._app.openapi()
    schemas = document["components"]["schemas"]
    for path, operations in document["paths"].items():
        for method, about in operations.items():
            yield (route := f"{method.upper()} {path}")
            yield from (f"{route} {p['in']} {p['name']}" for p in about.get("parameters", ()) if p["in"] != "path")
            body = about.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            body = schemas.get(body.get("anyOf", [body])[0].get("$ref", "").rpartition("/")[2], body)
            yield from (f"{route} body {field}" for field in body.get("properties", ()))


def commands(command=None, words="gpumuster"):
    command = command or typer.main.get_command(app)
    yield words
    yield from (f"{words} {flag}" for parameter in command.params for flag in parameter.opts + parameter.secondary_opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{words} {name}")


def public():
    variables = (f"GPUMUSTER_{name.upper()}" for name in Settings.model_fields)
    return {*python_names(), *optional_names(), *routes(), *commands(), *variables}


def test_nothing_public_has_gone_and_all_that_is_new_has_been_listed():
    promised, found = set((SAMPLES / "public.txt").read_text().splitlines()), public()
    assert promised - found == set(), "Users rely on these."
    assert found - promised == set(), "Add these to tests/samples/public.txt, if they are meant to stay for ever."


def test_every_setting_but_the_token_is_an_option_of_serve():
    options = {line.split(" --")[1].replace("-", "_") for line in commands() if line.startswith("gpumuster serve --")}
    assert Settings.model_fields.keys() - options == {"token"}


def test_the_manual_names_every_public_name_setting_and_command():
    def missing(page, names):
        words = set(re.findall(r"\w+", (ROOT / "docs" / page).read_text()))
        return set(names) - words

    members = (name for kind in (gm.Cluster, gm.Group, gm.Run, gm.Here, gm.ShardedTensor) for name in dir(kind))
    assert missing("python.md", [*gm.__all__, *(name for name in members if name[0] != "_")]) == set()
    assert missing("python.md", (name for part in OPTIONAL_PARTS for name in getattr(gm, part).__all__)) == set()
    assert missing("settings.md", Settings.model_fields) == set()
    assert missing("command-line.md", typer.main.get_command(app).commands) == set()


def test_every_link_in_the_manual_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert anchor in ["", *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings)], page.name
