// Unpacks the chart library and the data, and sets each section going.
function unpack(name) {
  const text = document.getElementById(`packed-${name}`).textContent;
  const bytes = Uint8Array.fromBase64?.(text) ?? Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

async function loadLibrary() {
  document.head.append(element("script", { textContent: await unpack("library").text() }));
}

function withFloats(value, floats) {
  if (value === null || typeof value !== "object" || typeof value[0] === "number") return value;
  if (Array.isArray(value.$floats)) return new Float32Array(floats, 4 * value.$floats[0], value.$floats[1]);
  for (const key of Object.keys(value)) value[key] = withFloats(value[key], floats);
  return value;
}

function setUpTheme() {
  const button = document.getElementById("theme");
  const system = matchMedia("(prefers-color-scheme: dark)");
  function set(isDark) {
    document.documentElement.dataset.theme = isDark ? "dark" : "light";
    button.ariaPressed = `${isDark}`;
    redrawAll();
  }
  button.addEventListener("click", () => set(button.ariaPressed !== "true"));
  system.addEventListener("change", () => set(system.matches));
  set(system.matches);
}

async function main() {
  setUpTheme();
  const [, packed, floats] = await Promise.all([loadLibrary(), unpack("data").json(), unpack("floats").arrayBuffer()]);
  const data = withFloats(packed, floats);
  findingCharts(data.findings);
  data.worlds?.forEach((world, index) => {
    for (const [name, setUp] of Object.entries({ heat: heatMap, modules: moduleTree, monitors })) {
      const section = document.getElementById(`${name}-${index}`);
      if (section) setUp(section, world);
    }
  });
  if (data.depth) comparisonCharts(document.getElementById("depth"), data);
  document.documentElement.dataset.ready = "true";
}

main();
