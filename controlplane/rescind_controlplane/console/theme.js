// Light or dark: the system's setting, until someone chooses.

const STORED = "rescind.theme";
const THEMES = ["system", "light", "dark"];

export const theme = () => THEMES.find((name) => name === localStorage.getItem(STORED)) ?? "system";

export function nextTheme() {
  localStorage.setItem(STORED, THEMES[(THEMES.indexOf(theme()) + 1) % THEMES.length]);
  apply();
}

function apply() {
  document.documentElement.dataset.theme = theme();
}

addEventListener("storage", apply);
apply();
