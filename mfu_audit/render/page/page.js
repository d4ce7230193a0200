// Draws the charts and makes the tables sortable.
"use strict";

const PRINT_WIDTH_PX = 690;
// The buttons are listed, since plotly's own set may offer to upload the chart.
const PLOT_CONFIG = { responsive: true, displaylogo: false, showTips: false, modeBarButtons: [["toImage"]] };

function embedded(id) {
  return JSON.parse(document.getElementById(id).textContent);
}

function drawCharts() {
  const charts = embedded("charts");
  for (const element of document.querySelectorAll("[data-chart]")) {
    const { data, layout } = charts[element.dataset.chart];
    Plotly.newPlot(element, data, layout, { ...PLOT_CONFIG, doubleClick: "reset" });
  }
}

// A browser does not wait for a resize before it prints.
function setChartWidths(width) {
  for (const element of document.querySelectorAll(".js-plotly-plot")) {
    Plotly.relayout(element, width ? { width } : { width: null, autosize: true });
  }
}

function sortKey(cell, isNumeric) {
  if (!isNumeric) return cell.textContent || null;
  return cell.dataset.value === undefined ? null : Number(cell.dataset.value);
}

function makeSortable(grid) {
  const body = grid.querySelector("tbody");
  const headings = [...grid.querySelectorAll("th")];
  const collator = new Intl.Collator("en", { numeric: true });
  let shown = Number(grid.dataset.shown);

  function show(rows) {
    rows.forEach((row, index) => (row.hidden = index >= shown));
    body.append(...rows);
  }

  headings.forEach((heading, column) => {
    heading.addEventListener("click", () => {
      const rows = [...body.rows];
      const isNumeric = rows.some((row) => "value" in row.cells[column].dataset);
      const order = heading.getAttribute("aria-sort");
      const descending = order ? order === "ascending" : heading.classList.contains("number");
      for (const other of headings) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
      const keyed = rows.map((row) => [sortKey(row.cells[column], isNumeric), row]);
      keyed.sort(([a], [b]) => {
        if (a === null || b === null) return (a === null) - (b === null); // unknown goes last, either way
        return (isNumeric ? a - b : collator.compare(a, b)) * (descending ? -1 : 1);
      });
      show(keyed.map(([, row]) => row));
    });
  });

  grid.querySelector(".more button")?.addEventListener("click", (event) => {
    shown = Infinity;
    show([...body.rows]);
    event.target.previousElementSibling.remove();
    event.target.remove();
  });
}

document.querySelectorAll(".grid").forEach(makeSortable);
drawCharts();
addEventListener("beforeprint", () => setChartWidths(PRINT_WIDTH_PX));
addEventListener("afterprint", () => setChartWidths(null));
