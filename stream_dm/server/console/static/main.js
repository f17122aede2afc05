import { Refusal, get } from "./api.js";
import { byId, h, show } from "./dom.js";
import { showAlerts, showDeadLetters } from "./events.js";
import { duration, instant } from "./format.js";
import { showClocks, showTiles } from "./health.js";
import { showModels } from "./models.js";
import { showPlan } from "./plan.js";

// An engine steps several times a second, also with no rows.
const STALLED_SECONDS = 5;

const pause = byId("pause");
const failures = new Map();
let overview = null;

async function showOverview(latest) {
  overview = latest;
  byId("file").textContent = latest.file;
  document.title = `${latest.file} · stream-dm`;
  showTiles(latest);
  showClocks(latest);
  await showPlan(latest);
}

function status() {
  if (failures.has("overview")) {
    const age = overview ? ` What is shown is from ${instant(overview.now)} UTC.` : "";
    return ["Disconnected", "bad", [`${failures.get("overview")} Trying again.${age}`]];
  }
  if (!overview) return ["Connecting", "plain", []];
  const problems = [...failures].map(([panel, why]) => `The ${panel} panel is out of date. ${why}`);
  if (overview.not_ready.length) {
    return ["Not ready", "bad", [...overview.not_ready.map((why) => `Not ready: ${why}.`), ...problems]];
  }
  const since = overview.now - (overview.stepped_at ?? overview.started);
  if (since > STALLED_SECONDS) {
    const causes = "The engine is compiling, in a long step, or waiting for a sink.";
    return ["Stalled", "warn", [`No step has ended for ${duration(since)}. ${causes}`, ...problems]];
  }
  return ["Ready", "good", problems];
}

function showStatus() {
  const [name, tone, problems] = pause.ariaPressed === "true" ? ["Frozen", "info", []] : status();
  show(byId("status"), name);
  byId("status").className = `badge ${tone}`;
  document.body.classList.toggle("stale", failures.has("overview"));
  show(byId("problems"), problems.map((problem) => h(`p.problem.${tone === "bad" ? tone : "warn"}`, problem)));
}

async function keepShowing(panel, draw, everyMs) {
  for (;;) {
    if (pause.ariaPressed === "false" && !document.hidden) {
      const latest = await get(`api/console/${panel}`).catch((error) => {
        failures.set(panel, error instanceof Refusal ? error.message : "The engine does not answer.");
      });
      if (latest && pause.ariaPressed === "false") {
        failures.delete(panel);
        await Promise.resolve(latest).then(draw).catch((error) => failures.set(panel, error.message));
      }
      showStatus();
    }
    await new Promise((resolve) => setTimeout(resolve, everyMs));
  }
}

pause.addEventListener("click", () => {
  pause.ariaPressed = String(pause.ariaPressed === "false");
  showStatus();
});

keepShowing("overview", showOverview, 1000);
keepShowing("alerts", showAlerts, 2000);
keepShowing("models", showModels, 2000);
keepShowing("dead-letters", showDeadLetters, 2000);
