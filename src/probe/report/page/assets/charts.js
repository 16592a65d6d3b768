// What all charts share. People with any kind of colour vision tell the colour of trouble from the others.
const TROUBLE = "#d55e00";
const LINE_COLOURS = ["#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#8c8c8c", "#7f6bd0", "#8a9a2b", "#2aa8b0"];
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const redraws = new Map();

// The chart library reads some HTML in its texts, and templates in those that show on hover.
const literal = (text) => String(text).replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const plain = (text) => text.replaceAll("<br>", ", ").replace(/&#(\d+);/g, (_, code) => String.fromCharCode(code));
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const span = ([first, last]) => (first === last ? `${first}` : `${first}-${last}`);
const spanOf = (noun, ends) => `${noun}${ends[0] === ends[1] ? "" : "s"} ${span(ends)}`;
const isShared = (spans) => spans.some(([first, last]) => first !== last);
const indexIn = (spans, number) =>
  spans.findIndex(([first, last]) => number !== null && first <= number && number <= last);
const within = (index, list) => Math.max(0, Math.min(index, list.length - 1));
const finite = (values) => Array.from(values, (value) => (Number.isFinite(value) ? value : null));

function figure(value, digits = 6) {
  if (!Number.isFinite(value)) return "not finite";
  const rounded = Number(value.toPrecision(digits));
  const isPlain = rounded === 0 || (Math.abs(rounded) >= 1e-4 && Math.abs(rounded) < 1e6);
  return isPlain ? `${rounded}` : rounded.toExponential();
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Of the `wanted` values, the first that is among the options is selected.
function fill(select, options, ...wanted) {
  select.replaceChildren(...options.map(([value, textContent]) => element("option", { value, textContent })));
  select.value = wanted.find((value) => options.some(([own]) => `${own}` === value)) ?? options[0][0];
}

function stepAxis(steps) {
  return { title: { text: "step" }, tickformat: "d", dtick: steps.at(-1) - steps[0] < 12 ? 1 : undefined };
}

function stepLine(step, line) {
  return { type: "line", x0: step, x1: step, y0: 0, y1: 1, yref: "paper", line: { width: 1, ...line } };
}

// A chart is drawn once it is near the screen, and again when the theme changes.
const nearScreen = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      nearScreen.unobserve(target);
      redraws.get(target)?.();
    }
  },
  { rootMargin: "300px" },
);

// `onClick` takes the point that was clicked.
function draw(target, make, onClick) {
  redraws.set(target, async () => {
    const { traces, xaxis, yaxis, ...layout } = make();
    const axis = { gridcolor: colour("grid"), zeroline: false, automargin: true, exponentformat: "e" };
    const common = {
      // Not transparent, since a downloaded picture has no page behind it.
      paper_bgcolor: colour("paper"),
      plot_bgcolor: colour("paper"),
      font: { color: colour("ink"), family: "system-ui, sans-serif" },
      margin: { l: 60, r: 10, t: 24, b: 40 },
      hovermode: "closest",
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, ...yaxis },
    };
    const modeBarButtons = [["resetScale2d", "toImage"]];
    const config = { responsive: true, displaylogo: false, showTips: false, modeBarButtons };
    await Plotly.react(target, traces, { ...common, ...layout }, config);
    target.removeAllListeners?.("plotly_click");
    if (onClick) target.on?.("plotly_click", ({ points: [point] }) => onClick(point));
  });
  nearScreen.observe(target);
}

function erase(container) {
  for (const chart of container.querySelectorAll(".chart")) {
    nearScreen.unobserve(chart);
    redraws.delete(chart);
    Plotly.purge(chart);
  }
  container.replaceChildren();
}

function redrawAll() {
  for (const target of redraws.keys()) nearScreen.observe(target);
}

// Returns the line below the chart that tells its values. `move` takes the step down and the step across.
function onArrows(chart, label, move) {
  const output = element("output", { ariaLive: "polite" });
  Object.assign(chart, { tabIndex: 0, role: "application", ariaLabel: `${label}. The arrow keys move through it.` });
  chart.after(output);
  chart.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(MOVES, event.key) || event.altKey || event.metaKey) return;
    event.preventDefault();
    move(...MOVES[event.key]);
  });
  return output;
}

// Left and right go from point to point, and up and down to the nearest point of another series.
function readPoints(chart, label, onPoint) {
  let at = -1;
  const output = onArrows(chart, label, (down, across) => {
    const points = (chart.data ?? []).flatMap(({ x, y, text }, curveNumber) => {
      const all = (text ?? []).map((own, pointNumber) => ({ curveNumber, pointNumber, x: x[pointNumber], text: own }));
      return all.filter(({ pointNumber }) => y[pointNumber] !== null);
    });
    if (!points.length) return;
    points.sort((one, other) => one.x - other.x);
    const current = points[at];
    if (current && down) {
      const series = [...new Set(points.map(({ curveNumber }) => curveNumber))].sort((one, other) => one - other);
      const wanted = series[within(series.indexOf(current.curveNumber) + down, series)];
      const gap = (point) => (point.curveNumber === wanted ? Math.abs(point.x - current.x) : Infinity);
      at = points.indexOf(points.reduce((best, point) => (gap(point) < gap(best) ? point : best)));
    } else {
      at = current ? within(at + across, points) : 0;
    }
    output.textContent = plain(points[at].text);
    Plotly.Fx.hover(chart, [{ curveNumber: points[at].curveNumber, pointNumber: points[at].pointNumber }]);
    onPoint?.(points[at]);
  });
}

function queryBox(query) {
  const summary = element("summary", {}, "These numbers as SQL, for probe query");
  return element("details", { className: "query quiet" }, summary, element("pre", {}, query));
}
