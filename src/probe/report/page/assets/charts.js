// What all charts share. Colours are Okabe and Ito's, which people with any kind of colour vision tell apart.
const TROUBLE = "#d55e00";
const LINE_COLOURS = [TROUBLE, "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c", "#7f6bd0"];
const redraws = new Map();

// The chart library reads some HTML in its texts, and templates in those that show on hover.
const literal = (text) => String(text).replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const span = ([first, last]) => (first === last ? `${first}` : `${first}-${last}`);
const spanOf = (noun, ends) => `${noun}${ends[0] === ends[1] ? "" : "s"} ${span(ends)}`;
const figure = (value) => (Number.isFinite(value) ? `${Number(value.toPrecision(4))}` : "not finite");
const finite = (values) => Array.from(values, (value) => (Number.isFinite(value) ? value : null));

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function fill(select, options, chosen) {
  select.replaceChildren(...options.map(([value, textContent]) => element("option", { value, textContent })));
  if (options.some(([value]) => value === chosen)) select.value = chosen;
}

function stepAxis(steps) {
  return { title: { text: "step" }, tickformat: "d", dtick: steps.at(-1) - steps[0] < 12 ? 1 : undefined };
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

function draw(target, make, afterwards) {
  redraws.set(target, () => {
    const { traces, xaxis, yaxis, ...layout } = make();
    const axis = { gridcolor: colour("grid"), zeroline: false, automargin: true, exponentformat: "e" };
    const common = {
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { color: colour("ink"), family: "system-ui, sans-serif" },
      margin: { l: 60, r: 10, t: 24, b: 40 },
      hovermode: "closest",
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, ...yaxis },
    };
    const modeBarButtons = [["resetScale2d", "toImage"]];
    const config = { responsive: true, displaylogo: false, showTips: false, modeBarButtons };
    Plotly.react(target, traces, { ...common, ...layout }, config).then(afterwards);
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
