// A comparison's errors, beside what rounding explains.
const STATUSES = {
  ok: { name: "within rounding", marker: { color: LINE_COLOURS[1], symbol: "circle", size: 5 } },
  unjudged: { name: "not judged", marker: { color: "#8c8c8c", symbol: "circle-open", size: 5 } },
  consequence: { name: "consequence", marker: { color: "#e69f00", symbol: "triangle-up", size: 6 } },
  cause: { name: "cause", marker: { color: TROUBLE, symbol: "star", size: 16 } },
};
// A logarithmic axis has no place for an error of zero, nor for one that can't be measured.
const [NO_ERROR, WHOLLY_WRONG] = [1e-9, 10];

function depthChart(step, error) {
  const [errors, limits] = [step[error], step[`${error}_limit`]];
  const height = (at) => {
    const unknown = ["cause", "consequence"].includes(step.status[at]) ? WHOLLY_WRONG : null;
    return Number.isFinite(errors[at]) ? Math.max(errors[at], NO_ERROR) : unknown;
  };
  const describe = (at) => {
    const sizes = Number.isFinite(errors[at]) ? `: ${figure(errors[at])}` : "";
    const tensor = literal(`${step.name[at]}: ${step.role[at]} ${step.slot[at] ?? ""}`);
    return `${tensor}<br>ranks ${step.ranks[at]}<br>${step.difference[at]}${sizes}`;
  };
  const indices = step.position.map((_, at) => at);
  const traces = Object.entries(STATUSES).map(([status, look]) => {
    const own = indices.filter((at) => step.status[at] === status);
    const points = { x: own.map((at) => step.position[at]), y: own.map(height), text: own.map(describe) };
    return { ...points, mode: "markers", hoverinfo: "text", ...look };
  });
  const line = { color: colour("quiet"), width: 1, shape: "hvh" };
  const band = { fill: "tozeroy", fillcolor: "rgba(128,128,128,0.15)", connectgaps: true, hoverinfo: "skip" };
  const cause = indices.filter((at) => step.status[at] === "cause" && height(at) !== null).slice(0, 1);
  return {
    traces: [{ x: step.position, y: finite(limits), mode: "lines", name: "what rounding explains", line, ...band }, ...traces],
    annotations: cause.map((at) => {
      const place = { x: step.position[at], y: Math.log10(height(at)), ay: -28, standoff: 8 };
      return { ...place, text: literal(`${step.role[at]} of ${step.name[at]}`), arrowcolor: colour("ink") };
    }),
    xaxis: { title: { text: "tensors, in the order of cause and effect" } },
    yaxis: { type: "log" },
    showlegend: true,
  };
}

function byStepChart({ steps, excess }) {
  const x = steps.map(([first]) => first);
  const y = Array.from(excess, (value) => Math.max(value, 1e-3));
  const text = steps.map((ends, at) => `${spanOf("step", ends)}: ${figure(excess[at])}`);
  const line = { color: colour("quiet"), dash: "dash", width: 1 };
  return {
    traces: [{ x, y, text, mode: "lines+markers", hoverinfo: "text", line: { color: LINE_COLOURS[1] } }],
    shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: 1, y1: 1, line }],
    xaxis: stepAxis(x),
    yaxis: { type: "log" },
  };
}

function comparisonCharts(section, data) {
  const select = section.querySelector("select");
  const hasWorlds = data.depth.some(({ world }) => world !== data.depth[0].world);
  fill(select, data.depth.map(({ world, step }, index) => [index, hasWorlds ? `${step} of ${world}` : step]));
  const show = () => {
    for (const chart of section.querySelectorAll("[data-error]")) {
      draw(chart, () => depthChart(data.depth[select.value], chart.dataset.error));
    }
  };
  select.addEventListener("change", show);
  show();
  const byStep = section.querySelector("#by-step");
  if (byStep) draw(byStep, () => byStepChart(data.by_step));
}
