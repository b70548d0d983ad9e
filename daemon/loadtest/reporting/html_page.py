"""The report as one HTML file, which loads nothing and runs nothing."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from treadle.daemon.loadtest.plots import COLOURS, plots, series_of
from treadle.daemon.loadtest.settings import Json
from treadle.daemon.loadtest.tables import server_name, setting, tables, verdicts


def page(report: Json) -> str:
    legend = [
        (index % COLOURS, server_name(report, each.server) + f", {each.neighbours} neighbours" * bool(each.neighbours))
        for index, each in enumerate(series_of(report))
    ]
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
    return template.render(
        report=report,
        setting=setting(report),
        verdicts=verdicts(report),
        tables=tables(report),
        plots=list(plots(report)),
        legend=legend,
    )
