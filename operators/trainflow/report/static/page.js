// What a served page adds to the saved one: Airflow's theme, charts by Plotly, live parts and a live log.
"use strict";

const root = document.documentElement;
const plotlyAddress = document.currentScript.dataset.plotly;
const logScales = new Set();
let plotly;

function followTheme() {
  const chosen = localStorage.getItem("theme");
  const dark = chosen === "dark" || (chosen !== "light" && matchMedia("(prefers-color-scheme: dark)").matches);
  root.style.colorScheme = root.dataset.theme = dark ? "dark" : "light";
}

function loadPlotly() {
  plotly ??= new Promise((loaded) => {
    document.head.append(Object.assign(document.createElement("script"), { src: plotlyAddress, onload: loaded }));
  });
  return plotly;
}

// Plotly reads its labels as markup.
const literally = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;");

// Each series looks like its path in the server's drawing, so the style sheet alone holds the colours.
function trace(series, path) {
  const { stroke, strokeWidth, strokeDasharray, opacity } = getComputedStyle(path);
  return {
    ...series,
    name: literally(series.name),
    mode: series.x.length > 1 ? "lines" : "markers",
    opacity: Number(opacity),
    marker: { color: stroke, size: 9 },
    line: { color: stroke, width: parseFloat(strokeWidth), dash: strokeDasharray === "none" ? "solid" : "dash" },
  };
}

async function draw(figure) {
  await loadPlotly();
  const { series, labels, log, top } = JSON.parse(figure.dataset.plot);
  const drawing = figure.querySelector(".drawing");
  const paths = drawing.querySelectorAll("path");
  const toggle = figure.querySelector(".log-scale");
  const isLog = (toggle.querySelector("input").checked = logScales.has(figure.dataset.name));
  const grid = getComputedStyle(drawing.querySelector("line") ?? drawing).stroke;
  const lines = { gridcolor: grid, zerolinecolor: grid };
  const axis = { ...lines, automargin: true, exponentformat: "e", minorloglabels: "complete" };
  const ticks = labels.length ? { tickvals: [...labels.keys()], ticktext: labels.map(literally) } : {};
  const limit = top === null || isLog ? {} : { autorangeoptions: { clipmax: top } };
  const layout = {
    height: 240,
    margin: { l: 8, r: 8, t: 8, b: 8 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: getComputedStyle(toggle).color, size: 11 },
    hoverlabel: { namelength: -1, bgcolor: getComputedStyle(document.body).backgroundColor },
    hovermode: series.length > 10 || series.every((each) => each.x.length === 1) ? "closest" : "x unified",
    showlegend: false,
    xaxis: { ...axis, ...ticks, type: log ? "log" : "linear" },
    yaxis: { ...axis, ...limit, type: isLog ? "log" : "linear", hoverformat: ".6~g" },
  };
  toggle.hidden = false;
  figure.classList.add("plotted");
  const traces = series.map((each, index) => trace(each, paths[index]));
  Plotly.react(figure.querySelector(".plot"), traces, layout, { displayModeBar: false, responsive: true });
}

const drawAll = (part = document) => part.querySelectorAll("figure[data-plot]").forEach(draw);

async function showLog() {
  const log = document.querySelector("pre.log");
  if (!log) return;
  const wasAtEnd = !log.dataset.shown || log.scrollHeight - log.scrollTop - log.clientHeight < 20;
  if (log.dataset.src) {
    const answer = await fetch(log.dataset.src);
    const text = await answer.text();
    const reason = () => new DOMParser().parseFromString(text, "text/html").querySelector("pre")?.textContent;
    log.textContent = answer.ok ? text : `The log cannot be read from here: ${reason() ?? answer.status}`;
  }
  log.dataset.shown = true;
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

// Only a part that has changed is replaced, so that what a person has typed or ticked stays.
const parts = (page) => new Map([...page.querySelectorAll("[data-part]")].map((part) => [part.dataset.part, part]));
const served = new Map();

async function refresh() {
  const answer = await fetch(location.href);
  if (answer.redirected || answer.status === 401) return location.reload();
  if (!answer.ok) return;
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  const ours = parts(document);
  for (const [name, part] of parts(page)) {
    const old = ours.get(name);
    if (served.get(name) === part.innerHTML || !old || old.querySelector("input[name=run]:checked")) continue;
    served.set(name, part.innerHTML);
    old.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
    old.replaceWith(part);
    drawAll(part);
  }
  document.body.dataset.live = page.body.dataset.live;
}

async function keepFresh() {
  await showLog().catch(console.warn);
  while (Number(document.body.dataset.live)) {
    await new Promise((wake) => setTimeout(wake, 1000 * document.body.dataset.live));
    if (!document.hidden) await refresh().then(showLog).catch(console.warn);
  }
}

followTheme();
for (const [target, event] of [[window, "storage"], [matchMedia("(prefers-color-scheme: dark)"), "change"]]) {
  target.addEventListener(event, () => {
    const before = root.dataset.theme;
    followTheme();
    if (root.dataset.theme !== before) drawAll();
  });
}

document.addEventListener("change", ({ target }) => {
  const figure = target.closest("figure[data-plot]");
  if (figure) {
    logScales[target.checked ? "add" : "delete"](figure.dataset.name);
    draw(figure);
  } else if (target.matches("form[method=get] select")) {
    target.form.requestSubmit();
  }
});

// Airflow's frame may not open another window or leave itself, but a link in Airflow's own page may.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[target]");
  if (link && parent !== window) {
    event.preventDefault();
    Object.assign(parent.document.createElement("a"), { href: link.href, target: link.target, rel: link.rel }).click();
  }
});

document.addEventListener("DOMContentLoaded", () => {
  for (const [name, part] of parts(document)) served.set(name, part.innerHTML);
  drawAll();
  keepFresh();
});
