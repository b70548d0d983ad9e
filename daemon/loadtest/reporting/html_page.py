"""Renders a report as one HTML file, which loads nothing and runs nothing."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from treadle.daemon.loadtest.reporting.plots import SERIES_COLOURS, PlotSeries, plot_series, report_plots
from treadle.daemon.loadtest.reporting.tables import report_tables, server_name, setup_lines, verdicts
from treadle.daemon.loadtest.settings import Json


def render_html_report(report: Json) -> str:
    """Fills in `page.html` with a report's sentences, plots and tables."""
    legend = [
        (index % SERIES_COLOURS, _series_name(report, series)) for index, series in enumerate(plot_series(report))
    ]
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
    return template.render(
        report=report,
        setup_lines=setup_lines(report),
        verdicts=verdicts(report),
        tables=report_tables(report),
        plots=list(report_plots(report)),
        legend=legend,
    )


def _series_name(report: Json, series: PlotSeries) -> str:
    name = server_name(report, series.server_index)
    return f"{name}, {series.neighbours} neighbours" if series.neighbours else name
