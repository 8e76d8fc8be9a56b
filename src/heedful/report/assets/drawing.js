// Draws one step of a replay. Names from a run only ever reach the page as text.

const SIGNAL = "#D55E00", INK = "#000000", FAINT = [244, 246, 248], DEEP = [8, 48, 107];
const MOST_NUMBERED = 12, MOST_BARS = 8, ZOOM_RADII = 36;

function element(tag, text = "", attributes = {}) {
  const isShape = ["svg", "circle", "polygon", "line", "text", "title", "g"].includes(tag);
  const node = isShape
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.textContent = text;
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

const short = (value) => String(Number(value.toPrecision(Math.abs(value) < 10 ? 2 : 4)));

// An observed value, to a hundredth of how far it moves in the episode, or of 1 if that is less.
function reading(observation, step, agent, index) {
  const at = (time) => slice(observation, time, agent)[index], value = at(step);
  if (!value || !Number.isFinite(value)) return String(value);
  const episode = Array.from({ length: observation.shape[0] }, (_, time) => at(time));
  const span = Math.min(Math.max(...episode) - Math.min(...episode) || 1, Math.abs(value), 1);
  const size = (x) => Math.floor(Math.log10(Math.abs(x)));
  const digits = Math.min(size(value) - size(span) + 3, observation.is_double ? 15 : 7);
  return String(Number(value.toPrecision(digits)));
}

// The part of an array under some leading indices, flat.
function slice({ shape, values }, ...indices) {
  let start = 0, size = values.length;
  indices.forEach((index, axis) => (start += index * (size /= shape[axis])));
  return values.subarray(start, start + size);
}

function shape(form, colour, thing) {
  const [x, y] = thing, size = thing.at(-1);
  if (form === "disc") return element("circle", "", { cx: x, cy: y, r: size, fill: colour });
  if (form === "line") {
    const ends = { x1: x, y1: y, x2: thing[2], y2: thing[3] };
    return element("line", "", { ...ends, stroke: colour, "stroke-width": 2 * size });
  }
  const corners = form === "square" ? [-1, -1, 1, -1, 1, 1, -1, 1] : [0, -1, 1, 0, 0, 1, -1, 0];
  const points = corners.map((offset, index) => thing[index % 2] + offset * size).join(" ");
  const edges = form === "square" ? "crispEdges" : "auto";
  return element("polygon", "", { points, fill: colour, "shape-rendering": edges });
}

function halo([x, y, size], colour, width) {
  const stroke = { stroke: colour, "stroke-width": width, fill: "none" };
  return element("circle", "", { cx: x, cy: y, r: size, ...stroke });
}

function arrow(from, to, boldness, pixel) {
  const length = Math.hypot(to[0] - from[0], to[1] - from[1]);
  const group = element("g", "", { class: "arrow", opacity: 0.25 + 0.6 * boldness });
  if (length <= from[2] + to[2]) return group;
  const [dx, dy] = [(to[0] - from[0]) / length, (to[1] - from[1]) / length];
  // A little to one side, so that two agents' arrows to each other stay apart.
  const at = (along, across) => {
    const side = (across + 2) * pixel;
    return [from[0] + dx * along - dy * side, from[1] + dy * along + dx * side];
  };
  const tip = length - to[2], barb = Math.min(8, (tip - from[2]) / pixel / 3), neck = tip - barb * pixel;
  const head = [at(tip, 0), at(neck, 0.45 * barb), at(neck, -0.45 * barb)].join(" ");
  const shaft = [...at(from[2], 0), ...at(neck, 0), (0.3 + 0.06 * barb * boldness) * pixel];
  group.append(shape("line", INK, shaft), element("polygon", "", { points: head, fill: INK }));
  return group;
}

function drawWorld(svg, replay, step, chosen, measure, isZoomed) {
  const { arrays, layers, agents } = replay, nodes = [], last = layers.length - 1;
  const body = (agent) => slice(arrays[`layer.${last}`], step, agent);
  const [centreX, centreY, radius] = body(chosen), whole = [replay.width, replay.height];
  const share = isZoomed && radius ? Math.min((ZOOM_RADII * radius) / replay.width, 0.6) : 1;
  const corner = [centreX, centreY].map((centre, axis) =>
    Math.min(Math.max(centre - (share * whole[axis]) / 2, 0), (1 - share) * whole[axis]));
  svg.setAttribute("viewBox", [...corner, ...whole.map((side) => share * side)].join(" "));
  const pixel = (share * replay.width) / (svg.clientWidth || 480);
  layers.forEach((layer, index) => {
    const things = arrays[`layer.${index}`];
    for (let row = 0; row < things.shape[1]; row++) {
      const thing = slice(things, step, row);
      if (!thing.at(-1) || (layer.seen_by && layer.seen_by[row] !== chosen)) continue;
      const node = shape(layer.form, layer.colour, thing);
      if (layer.seen_by) node.classList.add("seen");
      if (index === last) node.dataset.agent = row;
      if (index === last) node.append(element("title", agents[row]));
      nodes.push(node);
    }
  });
  const boldness = arrays[`arrows.${measure}`];
  for (const [edge, bold] of boldness ? slice(boldness, step).entries() : []) {
    if (!bold) continue;
    const [receiver, sender] = [Math.floor(edge / agents.length), edge % agents.length];
    nodes.push(arrow(body(sender), body(receiver), bold, pixel));
    Object.assign(nodes.at(-1).dataset, { sender, receiver });
  }
  agents.forEach((_, agent) => {
    const [x, y, size] = body(agent);
    if (!size) return;
    if (agent === chosen) nodes.push(halo([x, y, size], INK, 2 * pixel));
    if (arrays.raised && slice(arrays.raised, step)[agent]) {
      nodes.push(halo([x, y, 1.5 * size], SIGNAL, 3 * pixel));
      nodes.at(-1).classList.add("signal");
      const place = { x: x + 1.7 * size, y: y - 1.7 * size, fill: SIGNAL, "font-size": 13 * pixel };
      if (arrays.word) nodes.push(element("text", slice(arrays.word, step)[agent], place));
    }
    const height = Math.min(1.4 * size, 15 * pixel);
    if (height >= 6.5 * pixel) nodes.push(element("text", agent, { x, y, fill: "#fff", "font-size": height }));
  });
  svg.replaceChildren(...nodes);
}

// One pixel for each value, from faint at 0 to deep at 1.
function paint(canvas, values, columns) {
  [canvas.width, canvas.height] = [columns, Math.ceil(values.length / columns)];
  const image = new ImageData(canvas.width, canvas.height);
  values.forEach((value, index) => {
    const depth = Math.min(Math.max(value, 0), 1);
    image.data.set([...FAINT.map((faint, c) => faint + depth * (DEEP[c] - faint)), 255], 4 * index);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function drawObservation(box, replay, step, chosen) {
  const values = slice(replay.arrays.observation, step, chosen), canvas = box.querySelector("canvas");
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  paint(canvas, values.map((value) => (value - low) / (high - low || 1)), Math.min(values.length, 32));
  canvas.style.maxWidth = `${24 * canvas.width}px`;
  box.querySelector("h3").textContent = `What ${replay.agents[chosen]} sees`;
  box.querySelector("p").textContent = values.length <= MOST_NUMBERED
    ? [...values.keys()].map((index) => reading(replay.arrays.observation, step, chosen, index)).join(", ")
    : `${values.length} values, from ${short(low)} (pale) to ${short(high)} (dark)`;
}

function drawChoice(box, replay, step, chosen) {
  const { arrays, agents, outline } = replay, isHere = slice(arrays.alive, step)[chosen];
  const action = slice(arrays.action, step, chosen), policy = slice(arrays.policy, step, chosen);
  const columns = [[arrays.influence ? "as it was" : "", policy]];
  // Only the influence that counts is in the page, and each such message changes a bar.
  const nats = arrays.influence && isHere ? slice(arrays.influence, step, chosen) : [0];
  const most = Math.max(...nats), without = most > 0 ? slice(arrays.without, step, chosen) : policy;
  if (arrays.influence && isHere) {
    columns.push(most > 0 ? [`without ${agents[nats.indexOf(most)]}`, without] : ["no sender moves it", null]);
  }
  const isPlain = action.length === 1 && !replay.controls;
  const did = isPlain && replay.names_actions ? outline[action[0]] : [...action].map(short).join(", ");
  box.querySelector("h3").textContent = `${agents[chosen]} ${isHere ? `does: ${did}` : "is absent"}`;
  const peak = (option) => Math.max(Math.abs(policy[option]), Math.abs(without[option]));
  const change = (option) => Math.abs(policy[option] - without[option]);
  const byPeak = [...outline.keys()].sort((a, b) => peak(b) - peak(a));
  const mostChanged = byPeak.reduce((a, b) => (change(b) > change(a) ? b : a));
  const options = [...new Set([mostChanged, ...byPeak])].slice(0, MOST_BARS);
  const header = element("tr");
  header.append(element("th"), ...columns.map(([name]) => element("th", name)));
  const rows = options.sort((a, b) => a - b).map((option) => {
    const row = element("tr", "", { class: outline[option] === did && isHere ? "taken" : "" });
    const isControl = option >= outline.length - replay.controls; // controls come last
    row.append(element("th", outline[option]), ...columns.map(([, values]) => {
      if (!values) return element("td");
      const value = isHere ? values[option] : 0, share = isControl ? (value + 1) / 2 : value;
      const text = isControl ? value.toFixed(2) : `${Math.round(100 * value)}%`;
      return element("td", text, { style: `--share: ${100 * share}%` });
    }));
    return row;
  });
  box.querySelector("table").replaceChildren(header, ...rows);
}
