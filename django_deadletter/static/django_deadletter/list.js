// Ticks a whole page of a list. Only while all of it is ticked can the other pages be added.
"use strict";
{
    const page = document.getElementById("action-toggle");
    const rows = [...document.querySelectorAll("#dl-rows .action-select")];
    const everyPage = document.querySelector("#dl-rows [name=select_across]");
    let last = null;

    const update = () => {
        page.checked = rows.every((row) => row.checked);
        if (everyPage) {
            everyPage.parentElement.hidden = !page.checked;
            everyPage.checked &&= page.checked;
        }
    };
    const tick = (some, checked) => {
        some.forEach((row) => (row.checked = checked));
        update();
    };

    if (page) {
        page.addEventListener("change", () => tick(rows, page.checked));
        rows.forEach((row, at) =>
            row.addEventListener("click", (event) => {
                const from = event.shiftKey ? (last ?? at) : at;
                tick(rows.slice(Math.min(from, at), Math.max(from, at) + 1), row.checked);
                last = at;
            }),
        );
        // The Back button restores the ticks.
        window.addEventListener("pageshow", update);
    }
}
