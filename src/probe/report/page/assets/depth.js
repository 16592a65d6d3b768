// A comparison's errors, beside their limits.
const GREY = "#8c8c8c";
const POINT_LOOKS = {
  "within rounding": { color: LINE_COLOURS[0], symbol: "circle", size: 5 },
  "within inherited drift": { color: LINE_COLOURS[3], symbol: "diamond", size: 6 },
  "can't be judged": { color: GREY, symbol: "circle-open", size: 7 },
  consequence: { color: "#e69f00", symbol: "triangle-up", size: 6 },
  cause: { color: TROUBLE, symbol: "star", size: 16 },
};
// In the order of depth.py.
const STEP_STATES = ["within rounding", "within inherited drift", "can't be judged", "beyond the limit"];
const STEP_LOOKS = { ...POINT_LOOKS, "beyond the limit": { color: TROUBLE, symbol: "square", size: 8 } };
// A logarithmic axis has no place for an error of zero, nor for one that can't be measured.
const [NO_ERROR, WHOLLY_WRONG] = [1e-9, 10];

const tensorName = (name, role, slot) => literal(`${role}${slot ? ` ${slot}` : ""} of ${name}`);

// Drift that comes from an error widens the limits as much as drift from rounding does, so passing them proves nothing.
function pointState(status, difference) {
  if (status === "unjudged") return "can't be judged";
  if (difference === "inherited") return status === "ok" ? "within inherited drift" : "can't be judged";
  return status === "ok" ? "within rounding" : status;
}

function depthChart(step, error) {
  const [errors, limits] = [step[error], step[`${error}_limit`]];
  const height = (at) => {
    const unknown = ["cause", "consequence"].includes(step.status[at]) ? WHOLLY_WRONG : null;
    return Number.isFinite(errors[at]) ? Math.max(errors[at], NO_ERROR) : unknown;
  };
  const describe = (at) => {
    const size = Number.isFinite(errors[at]) ? figure(errors[at], 4) : "not measurable";
    const limit = Number.isFinite(limits[at]) ? `, limit ${figure(limits[at], 4)}` : "";
    const tensor = tensorName(step.name[at], step.role[at], step.slot[at]);
    return `${tensor}<br>ranks ${step.ranks[at]}<br>${step.difference[at]}: ${size}${limit}`;
  };
  const indices = step.position.map((_, at) => at);
  const traces = Object.entries(POINT_LOOKS).map(([name, marker]) => {
    const own = indices.filter((at) => pointState(step.status[at], step.difference[at]) === name);
    const points = { x: own.map((at) => step.position[at]), y: own.map(height), text: own.map(describe) };
    return { ...points, name, marker, mode: "markers", hoverinfo: "text" };
  });
  const line = { color: colour("quiet"), width: 1, shape: "hvh" };
  const band = { fill: "tozeroy", fillcolor: "rgba(128,128,128,0.15)", connectgaps: true, hoverinfo: "skip" };
  const cause = indices.filter((at) => step.status[at] === "cause" && height(at) !== null).slice(0, 1);
  return {
    traces: [
      {
        x: step.position,
        y: finite(limits),
        mode: "lines",
        name: "limit: rounding and inherited drift",
        line,
        ...band,
      },
      ...traces,
    ],
    annotations: cause.map((at) => {
      const place = { x: step.position[at], y: Math.log10(height(at)), ay: -28, standoff: 8 };
      return { ...place, text: tensorName(step.name[at], step.role[at], step.slot[at]), arrowcolor: colour("ink") };
    }),
    xaxis: { title: { text: "tensors, in the order of cause and effect" } },
    yaxis: { type: "log" },
    showlegend: true,
  };
}

function causeChart({ steps, distance, scale }, chosenStep) {
  const x = steps.map(([first]) => first);
  const trace = (name, values, line) => ({
    x,
    y: Array.from(values, (value) => (Number.isNaN(value) ? null : value)),
    text: steps.map((ends, at) => `${spanOf("step", ends)}: ${name} ${figure(values[at], 4)}`),
    ...{ name, line, mode: "lines+markers", hoverinfo: "text" },
  });
  return {
    traces: [
      trace("distance", distance, { color: TROUBLE }),
      trace("difference in scale", scale, { color: LINE_COLOURS[0], dash: "dot" }),
    ],
    shapes: [stepLine(chosenStep, { color: colour("ink"), dash: "dot" })],
    xaxis: stepAxis(x),
    yaxis: { rangemode: "tozero" },
    showlegend: true,
  };
}

function byStepChart({ steps, excess, state }, chosenStep) {
  const traces = STEP_STATES.map((name, code) => {
    const own = steps.map((_, at) => at).filter((at) => state[at] === code);
    // Another shape, or a NaN, has no distance.
    const isMeasured = (at) => name !== "beyond the limit" || excess[at] > 1;
    const describe = (at) =>
      `${spanOf("step", steps[at])}: ${isMeasured(at) ? `${figure(excess[at], 4)}, ` : ""}${name}`;
    const y = own.map((at) => (isMeasured(at) ? Math.max(excess[at], 1e-3) : WHOLLY_WRONG));
    return {
      x: own.map((at) => steps[at][0]),
      y,
      text: own.map(describe),
      name,
      marker: STEP_LOOKS[name],
      mode: "markers",
      hoverinfo: "text",
    };
  });
  const limit = {
    type: "line",
    xref: "paper",
    x0: 0,
    x1: 1,
    y0: 1,
    y1: 1,
    line: { color: colour("quiet"), dash: "dash", width: 1 },
  };
  return {
    traces,
    shapes: [limit, stepLine(chosenStep, { color: colour("ink"), dash: "dot" })],
    xaxis: stepAxis(steps.map(([first]) => first)),
    yaxis: { type: "log" },
    showlegend: true,
  };
}

function comparisonCharts(section, world, index) {
  const chosen = choicesOf(index, { step: world.error_steps[0] });
  const select = section.querySelector("select");
  const chooseStep = ({ x }) => chosen.set({ step: x });
  const overSteps = {
    cause: (step) => causeChart(world.cause, step),
    steps: (step) => byStepChart(world.by_step, step),
  };
  for (const chart of section.querySelectorAll(".chart")) {
    readPoints(chart, chart.dataset.label, chart.dataset.over && chooseStep);
  }
  select.addEventListener("change", () => chosen.set({ step: select.value }));
  chosen.watch(["step"], () => {
    const gap = ({ step }) => Math.abs(step - (chosen.number("step") ?? 0));
    const shown = world.depth.reduce((best, own) => (gap(own) < gap(best) ? own : best));
    fill(
      select,
      world.depth.map(({ step }) => [step, step]),
      `${shown.step}`,
    );
    const isThinned = shown.num_tensors > shown.position.length;
    section.querySelector(".thinned").textContent = isThinned
      ? "Of neighbours that share a point, the one nearest to its limit is shown."
      : "";
    for (const chart of section.querySelectorAll("[data-error]"))
      draw(chart, () => depthChart(shown, chart.dataset.error));
    for (const chart of section.querySelectorAll("[data-over]"))
      draw(chart, () => overSteps[chart.dataset.over](shown.step), chooseStep);
  });
}
