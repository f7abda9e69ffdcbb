"use strict";

// Only the buttons that are of use here, and that work offline.
const config = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d", "toImage"]],
};

for (const chart of document.querySelectorAll(".chart")) {
  const figure = JSON.parse(chart.nextElementSibling.textContent);
  chart.style.height = `${figure.layout.height}px`;
  Plotly.newPlot(chart, figure.data, figure.layout, config);
}

for (const button of document.querySelectorAll("button[data-from]")) {
  button.addEventListener("click", () => {
    const chart = button.closest(".run").querySelector(".chart");
    const range = [Math.max(Number(button.dataset.from), 0), Number(button.dataset.to)];
    Plotly.relayout(chart, { "xaxis.range": range });
    chart.scrollIntoView({ block: "center" });
  });
}
