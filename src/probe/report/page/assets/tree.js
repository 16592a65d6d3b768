// The searchable tree of modules and parameters.
const MAX_ITEMS = 1000;

function treeOf(curves) {
  const nodes = new Map([["", { name: "", children: [], depth: -1, isOpen: true }]]);
  function nodeOf(name) {
    if (!nodes.has(name)) {
      const cut = name.lastIndexOf(".");
      const parent = nodeOf(name.slice(0, Math.max(cut, 0)));
      const node = { name, label: name.slice(cut + 1), parent, depth: parent.depth + 1, children: [], numbers: [] };
      nodes.set(name, node);
      parent.children.push(node);
    }
    return nodes.get(name);
  }
  curves.keys.forEach(([name], number) => {
    const node = nodeOf(name || "?");
    node.numbers.push(number);
    for (let each = node; each && !each.isBroken && isBroken(curves, number); each = each.parent) each.isBroken = true;
  });
  // Layers that are numbered go in that order, and all else in the order of the calls.
  for (const { children } of nodes.values()) {
    if (children.every(({ label }) => /^\d+$/.test(label))) children.sort((one, other) => one.label - other.label);
  }
  return nodes;
}

function moduleTree(section, world) {
  const [search, list] = ["input", ".tree"].map((each) => section.querySelector(each));
  const nodes = treeOf(world.modules);
  const types = new Map(Object.entries(world.types));
  const withCurves = [...nodes.values()].filter((node) => node.numbers?.length);
  let chosen = nodes.get(nameOfFinding(world, withCurves.map(({ name }) => name)) ?? nodes.get("").children[0].name);
  let visible = [];

  function item(node, isFlat) {
    const type = types.get(node.name) ?? "";
    const canFold = node.children.length > 0 && !isFlat;
    const fold = element("span", { className: "fold", ariaHidden: "true" }, canFold ? (node.isOpen ? "▾" : "▸") : "");
    const made = element("li", { role: "treeitem", ariaSelected: `${node === chosen}`, tabIndex: -1 }, fold);
    made.append(isFlat ? node.name : node.label, element("span", { className: "quiet" }, type === node.label ? "" : type));
    if (node.isBroken) made.append(element("span", { className: "bad", title: "has NaN or +Inf" }, "✕"));
    if (canFold) made.ariaExpanded = `${Boolean(node.isOpen)}`;
    made.ariaLevel = isFlat ? 1 : node.depth + 1;
    made.style.setProperty("--depth", made.ariaLevel - 1);
    made.addEventListener("click", ({ target }) => {
      node.isOpen = target === fold ? !node.isOpen : true;
      choose(node);
    });
    return made;
  }

  function render() {
    const terms = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const fits = ({ name }) => terms.every((term) => `${name} ${types.get(name) ?? ""}`.toLowerCase().includes(term));
    const below = (node, all) => node.children.flatMap((each) => [each, ...(all || each.isOpen ? below(each, all) : [])]);
    const found = below(nodes.get(""), terms.length > 0).filter(fits);
    const start = Math.max(0, found.indexOf(chosen) - MAX_ITEMS + 1);
    visible = found.slice(start, start + MAX_ITEMS);
    list.replaceChildren(...visible.map((node) => item(node, terms.length > 0)));
    const note = found.length ? `${found.length - visible.length} more: search for them` : "Nothing has that name";
    if (!found.length || found.length > MAX_ITEMS) list.append(element("li", { role: "none", className: "quiet" }, note));
    const current = list.children[Math.max(0, visible.indexOf(chosen))];
    current.tabIndex = 0;
    return current;
  }

  function showChosen() {
    section.querySelector(".chosen").textContent = chosen.name + (chosen.numbers.length ? "" : " has no records of its own");
    showCurves(section.querySelector(".curves"), world, world.modules, chosen.numbers);
  }

  function choose(node) {
    chosen = node;
    render().focus();
    showChosen();
  }

  list.addEventListener("keydown", (event) => {
    const at = [...list.children].indexOf(event.target);
    const node = visible[at];
    const fold = (isOpen) => Object.assign(node, { isOpen });
    const next = node && {
      ArrowDown: () => visible[at + 1],
      ArrowUp: () => visible[at - 1],
      ArrowRight: () => (node.isOpen ? node.children[0] : fold(true)),
      ArrowLeft: () => (node.isOpen && node.children.length ? fold(false) : node.parent),
      Home: () => visible[0],
      End: () => visible.at(-1),
      Enter: () => fold(!node.isOpen),
    }[event.key];
    if (!next) return;
    event.preventDefault();
    const target = next();
    choose(target?.name ? target : node);
  });
  search.addEventListener("input", render);
  for (let node = chosen; node; node = node.parent) node.isOpen = true;
  list.scrollTop = render().offsetTop - list.offsetTop - 200;
  showChosen();
}
