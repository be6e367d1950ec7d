// What is shown is kept in the address, so a view can be reloaded, shared, and left by the back button.

export const currentState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function withoutBlanks(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value != null && value !== ""));
}

export const linkTo = (changes) => `#${withoutBlanks({ ...currentState(), ...changes })}`;

/** An address that keeps nothing of the present view but the hidden runs, so that no old filter applies there. */
export const freshLink = (values) => `#${withoutBlanks({ hide: currentState().hide, ...values })}`;

let lastTyped = null;

/** Changes the view, so that Back returns to the present one. */
export function go(changes) {
  lastTyped = null;
  location.assign(linkTo(changes));
}

/** For typing and dragging. All changes that one control makes in a row are one step of the history. */
export function goWhileTyping(control, changes) {
  const goesOn = lastTyped?.control === control && lastTyped.address === linkTo({});
  const address = linkTo(changes);
  if (goesOn) location.replace(address);
  else location.assign(address);
  lastTyped = { control, address };
}

/** Gives a field its value from the address, as after Back. Text that means the same stays, with its cursor. */
export function followAddress(input, name) {
  const value = currentState()[name] ?? "";
  if (input.value !== value) input.value = value;
}

/** Writes what the page has chosen by itself into the address, so that it stays chosen. */
export const pin = (changes) => history.replaceState(null, "", linkTo(changes));

// Each start of the server makes a new token. A bookmark has an old one, so the last that worked here is tried too.
// The browser keeps this storage from every other port.
const FORBIDDEN = 403;
let token = new URLSearchParams(location.search).get("token");

export async function request(path, query = {}) {
  const address = `api/${path}?${Array.isArray(query) ? new URLSearchParams(query) : withoutBlanks(query)}`;
  const send = () => fetch(address, { headers: { Authorization: `token ${encodeURIComponent(token)}` } });
  let response = await send();
  const stored = localStorage.getItem("token");
  if (response.status === FORBIDDEN && stored && stored !== token) {
    token = stored;
    response = await send();
  }
  if (!response.ok) throw new Error(await response.text(), { cause: response.status });
  if (stored !== token) localStorage.setItem("token", token);
  return response;
}

export const ask = async (path, query) => (await request(path, query)).json();

/** For an image, which cannot send a header. */
export const addressWithToken = (path, query) => `api/${path}?${withoutBlanks({ ...query, token })}`;

/** For each run, the lines of each of the charts. */
export function askCurves(runs, charts) {
  const query = charts.map((chart) => ["chart", chart]);
  return Promise.all(runs.map((run) => ask(`runs/${run.id}/curves`, query)));
}
