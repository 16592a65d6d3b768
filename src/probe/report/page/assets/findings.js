// The charts inside a finding's evidence.
function distanceChart(distances) {
  const [x, y] = ["step", "relative_distance"].map((key) => distances.map((distance) => distance[key]));
  const text = x.map((step, at) => `step ${step}: ${figure(y[at], 3)}`);
  return {
    traces: [{ x, y, mode: "lines+markers", line: { color: TROUBLE }, text, hoverinfo: "text" }],
    xaxis: stepAxis(x),
    yaxis: { rangemode: "tozero" },
  };
}

function waitChart({ nodes, edges }) {
  const angle = (index) => Math.PI * (1 - (2 * index) / nodes.length);
  const [x, y] = [Math.cos, Math.sin].map((of) => nodes.map((_, index) => of(angle(index))));
  const arrows = edges.map(([start, end]) => {
    const ends = { ax: x[start], ay: y[start], x: x[end], y: y[end], axref: "x", ayref: "y" };
    return {
      ...ends,
      text: "",
      arrowhead: 2,
      arrowwidth: 2,
      arrowcolor: colour("ink"),
      standoff: 22,
      startstandoff: 22,
    };
  });
  return {
    traces: [
      {
        x,
        y,
        mode: "markers+text",
        text: nodes.map(
          (node) => `<b>${node.ranks}${node.is_culprit ? ": at fault" : ""}</b><br>${literal(node.state)}`,
        ),
        textposition: y.map((height) => (height > 0.01 ? "top center" : "bottom center")),
        marker: {
          size: 30,
          color: nodes.map((node) => (node.is_culprit ? TROUBLE : LINE_COLOURS[0])),
          symbol: nodes.map((node) => (node.is_culprit ? "diamond" : "circle")),
        },
        hoverinfo: "skip",
      },
    ],
    annotations: arrows,
    xaxis: { visible: false, range: [-2, 2], fixedrange: true },
    yaxis: { visible: false, range: [-1.8, 1.8], fixedrange: true },
    margin: { l: 0, r: 0, t: 0, b: 0 },
  };
}

function findingCharts(findings) {
  for (const chart of document.querySelectorAll("[data-distances]")) {
    readPoints(chart, "Distance between the replicas");
    draw(chart, () => distanceChart(findings[chart.dataset.distances].distances));
  }
  for (const chart of document.querySelectorAll("[data-waits]")) {
    const { graph } = findings[chart.dataset.waits];
    if (graph.nodes.length <= 2) chart.style.height = "140px";
    draw(chart, () => waitChart(graph));
  }
}
