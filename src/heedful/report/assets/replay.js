// The replay's panels and controls.

const STEP_MILLISECONDS = 80, SHORTEST_MILLISECONDS = 6000, CROWD = 20;
const MAPS = { attention: "Attention", target: "Target", influence: "Influence, nats" };
const $ = (id) => document.getElementById(id);
const copyOf = (id) => $(id).content.firstElementChild.cloneNode(true);
const optionsOf = (names) => names.map((name, value) => element("option", name, { value }));

async function inflate(replay) {
  for (const array of Object.values(replay.arrays)) {
    const bytes = Uint8Array.from(atob(array.data), (letter) => letter.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    const Values = array.is_double ? Float64Array : Float32Array;
    array.values = new Values(await new Response(stream).arrayBuffer());
  }
  return { ...replay, steps: replay.arrays.score.shape[0] };
}

class Panel {
  constructor(index) {
    this.root = $("panels").appendChild(copyOf("panel"));
    this.method = this.part(".method");
    this.method.append(...optionsOf(replays.map((replay) => replay.name)));
    this.method.value = index;
    this.method.disabled = replays.length === 1;
    this.method.onchange = arrange;
    this.part(".world").onclick = ({ target }) => {
      if (target.dataset.agent) show({ agent: target.dataset.agent });
    };
  }

  part(selector) { return this.root.querySelector(selector); }
  get replay() { return replays[this.method.value]; }

  arrange() {
    const { arrays, agents, layers, moments, pictures, stage, doubt } = this.replay;
    this.part(".when").textContent = `Recorded ${stage}${doubt ? `: ${doubt}` : ""}.`;
    this.part(".when").className = `when ${doubt ? "notice" : "aside"}`;
    this.part(".picture").hidden = !pictures.length;
    this.part(".sees").hidden = !arrays.observation;
    const keys = layers.filter((layer) => layer.name).map(({ name, form, colour }) => [
      name, shape(form, colour, form === "line" ? [0, 7, 14, 7, 1] : [7, 7, 6]),
    ]);
    if (arrays.raised) keys.push(["signal", halo([7, 7, 5], SIGNAL, 3)]);
    if (arrays.arrived) keys.push(["sender to receiver", arrow([-6, 5, 0], [14, 5, 0], 1, 1)]);
    this.part(".legend").replaceChildren(...keys.map(([name, node]) => {
      const item = element("li", name), icon = element("svg");
      icon.append(node);
      item.prepend(icon);
      return item;
    }));
    const maps = Object.keys(MAPS).filter((name) => arrays[name]).map((name) => this.map(name));
    this.part(".maps").replaceChildren(...maps);
    this.part(".maps").classList.toggle("large", agents.length > CROWD);
    if (!arrays.arrived) this.part(".maps").append(element("p", "This team is silent.", { class: "aside" }));
    this.part(".moments").hidden = !moments.length;
    this.part(".moments div").replaceChildren(...moments.map((moment) => {
      const { step, sender, receiver, nats } = moment;
      const button = element("button", `Step ${step + 1}: ${sender} → ${receiver}, ${short(nats)} nats`);
      button.title = `${agents[sender]} to ${agents[receiver]}`;
      button.onclick = () => jump(moment);
      return button;
    }));
  }

  map(name) {
    const figure = copyOf("map"), count = this.replay.agents.length, isFew = count <= 6;
    figure.dataset.name = name;
    figure.querySelector("figcaption").textContent = figure.querySelector("canvas").ariaLabel = MAPS[name];
    figure.querySelector(".top").textContent = short(this.replay.tops[name] ?? 1);
    for (const axis of figure.querySelectorAll(".rows, .columns")) {
      axis.append(...(isFew ? [...Array(count).keys()] : [0, count - 1]).map((n) => element("span", n)));
      axis.classList.toggle("ends", !isFew);
    }
    return figure;
  }

  draw(time, agent, measure) {
    const replay = this.replay, { arrays, agents } = replay;
    const step = Math.min(time, replay.steps - 1), chosen = Math.min(agent, agents.length - 1);
    const end = step < replay.steps - 1 ? "" : replay.is_whole ? " (ended)" : " (goes on)";
    this.part(".score").value = `score ${replay.scores[step]}${end}`;
    if (replay.pictures.length) this.part(".picture").src = replay.pictures[step];
    const drawn = measure === "attention" && !arrays.attention ? "influence" : measure;
    drawWorld(this.part(".world"), replay, step, chosen, drawn, $("zoom").checked);
    for (const figure of this.root.querySelectorAll(".map")) {
      const name = figure.dataset.name, top = replay.tops[name] ?? 1;
      paint(figure.querySelector("canvas"), slice(arrays[name], step).map((x) => x / top), agents.length);
    }
    if (arrays.observation) drawObservation(this.part(".sees"), replay, step, chosen);
    drawChoice(this.part(".choice"), replay, step, chosen);
  }
}

function arrange() {
  const shown = panels.map((panel) => panel.replay), agent = $("agent").value || 0;
  const { agents } = shown.reduce((a, b) => (b.agents.length > a.agents.length ? b : a));
  $("time").max = Math.max(...shown.map((replay) => replay.steps)) - 1;
  $("agent").replaceChildren(...optionsOf(agents));
  panels.forEach((panel) => panel.arrange());
  show({ agent: Math.min(agent, agents.length - 1) });
}

function show({ time = $("time").value, agent = $("agent").value } = {}) {
  [$("time").value, $("agent").value] = [time, agent]; // the slider clamps the time
  $("clock").value = `step ${$("time").valueAsNumber + 1} of ${Number($("time").max) + 1}`;
  for (const panel of panels) panel.draw($("time").valueAsNumber, Number(agent), $("arrows").value);
}

function play(wanted) {
  clearInterval(timer);
  timer = null;
  $("play").textContent = wanted ? "Pause" : "Play";
  if (!wanted) return;
  if ($("time").value === $("time").max) show({ time: 0 });
  const pause = Math.min(Math.max(SHORTEST_MILLISECONDS / $("time").max, STEP_MILLISECONDS), 500);
  timer = setInterval(() => {
    show({ time: $("time").valueAsNumber + 1 });
    if ($("time").value === $("time").max) play(false);
  }, pause);
}

function jump({ step, receiver }) {
  play(false);
  show({ time: step, agent: receiver });
}

function onKey(event) {
  const { top, bottom } = $("replay").getBoundingClientRect(), now = $("time").valueAsNumber;
  const isInView = event.target === document.body && top < innerHeight && bottom > 0;
  const isOurs = (isInView || $("replay").contains(event.target)) && !event.target.matches("select");
  if (!isOurs || event.ctrlKey || event.metaKey || event.altKey) return;
  const moments = panels.flatMap((panel) => panel.replay.moments).sort((a, b) => a.step - b.step);
  const next = moments.find((moment) => moment.step > now) ?? moments[0];
  const stride = event.shiftKey ? 10 : 1;
  const steps = { ArrowLeft: now - stride, ArrowRight: now + stride, Home: 0, End: $("time").max };
  if (event.key in steps) jump({ step: steps[event.key] });
  else if (event.key.toLowerCase() === "n" && next) jump(next);
  else if (event.key === " " && !event.target.matches("button, #zoom")) play(!timer);
  else return;
  event.preventDefault();
}

let timer = null;
const replays = await Promise.all(JSON.parse($("replays").textContent).map(inflate));
// A comparison opens on its last method, beside a team that was trained in silence if there is one.
const isTrainedSilent = (replay) => replay.trained_steps > 0 && !replay.arrays.arrived;
const baseline = Math.max(replays.slice(0, -1).findIndex(isTrainedSilent), 0);
const panels = [...new Set([replays.length - 1, baseline])].map((index) => new Panel(index));
const measures = ["attention", "influence"].filter((name) => replays.some((r) => r.arrays[name]));
$("arrows").append(...[...measures, "none"].map((name) => element("option", name)));
$("arrows").parentElement.hidden = !measures.length;
$("zoom").checked = panels[0].replay.agents.length > CROWD;
$("play").onclick = () => play(!timer);
$("time").oninput = () => jump({ step: $("time").value });
$("agent").onchange = $("arrows").onchange = $("zoom").onchange = window.onresize = () => show();
document.onkeydown = onKey;
arrange();
$("replay").dataset.ready = true;
