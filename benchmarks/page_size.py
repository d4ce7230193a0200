"""Size and drawing time of the HTML report, for a generated job and for any traces given.

    python -m benchmarks.page_size [--ranks 1024] [--keep DIR] [TRACES ...]

Needs chromium and playwright. Beside the wall time stands the CPU time of the page's main thread, which
a busy machine disturbs less, and the same for a page that only loads plotly.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from plotly.offline import get_plotlyjs

import mfu_audit
from tests.render.browser import PAINTED, chromium
from tests.render.jobs import late_job


def drawing_s(browser, path: Path) -> tuple[float, float]:
    """Wall and main-thread seconds from the request to the first frame with every chart."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")
    start = time.perf_counter()
    page.goto(path.absolute().as_uri(), timeout=300_000)
    page.evaluate(PAINTED)
    wall_s = time.perf_counter() - start
    metrics = {
        metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]
    }
    page.close()
    return wall_s, metrics["ThreadTime"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--keep", type=Path, help="Write the pages to this folder.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        job = late_job(Path(scratch, f"{arguments.ranks}-ranks"), arguments.ranks, arguments.ranks * 3 // 5)
        pages = [folder / "plotly-alone.html"]
        pages[0].write_text(f'<meta charset="utf-8"><script>{get_plotlyjs()}</script>', encoding="utf-8")
        for traces in (job, *arguments.traces):
            pages.append(folder / f"{traces.name}.html")
            mfu_audit.analyze(traces).to_html(pages[-1])
        print(f"{'page':<28}{'MB':>6}{'wall s':>9}{'thread s':>10}   (medians of 3)")
        with chromium() as browser:
            for page in pages:
                runs = [drawing_s(browser, page) for _ in range(3)]
                wall_s, thread_s = map(statistics.median, zip(*runs, strict=True))
                print(f"{page.stem:<28}{page.stat().st_size / 1e6:6.2f}{wall_s:9.2f}{thread_s:10.2f}")


if __name__ == "__main__":
    main()
