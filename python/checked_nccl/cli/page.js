"use strict";

const source = document.getElementById("source");

function choose(button) {
  document.querySelector(".chosen")?.classList.remove("chosen");
  button.classList.add("chosen");
  const call = document.createElement("code");
  call.textContent = button.querySelector("code").textContent;
  const facts = document.createElement("p");
  facts.append(call, " ", button.dataset.facts);
  const frames = document.getElementById(button.dataset.site).content.cloneNode(true);
  source.replaceChildren(facts, frames);
  source.scrollTop = 0;
}

// Shows the last calls, unless that would push the divergence out of sight.
function scrollToDivergence(timeline) {
  const tracks = timeline.querySelector(".tracks");
  tracks.scrollLeft = tracks.scrollWidth;
  const divergence = tracks.querySelector("th.divergence");
  if (divergence) {
    const names = tracks.querySelector("thead td").getBoundingClientRect();
    tracks.scrollLeft -= Math.max(0, names.right - divergence.getBoundingClientRect().left);
  }
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-site]");
  if (button) choose(button);
});

for (const timeline of document.querySelectorAll(".timeline")) {
  timeline.addEventListener("toggle", () => scrollToDivergence(timeline));
  scrollToDivergence(timeline);
}
