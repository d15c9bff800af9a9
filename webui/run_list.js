// Asks the server for a digest of the runs, and wakes the page only when that has changed and can be seen.
// Gradio's own timer would start an event at every tick, and each event costs a browser much work on a page this large.
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const idle = () => new Promise((resolve) => (window.requestIdleCallback ?? setTimeout)(resolve, {timeout: 10000}));
const SECONDS_BETWEEN_PLOTS = 10;

async function watch() {
    const address = `${location.pathname.replace(/\/$/, '')}/gradio_api/run/pulse`;
    const request = {method: 'POST', headers: {'content-type': 'application/json'}, body: '{"data": []}'};
    let shown = null;
    let drawn = null;
    let drawnAt = 0;
    while (element.isConnected) {
        await pause(2000);
        if (document.hidden || element.offsetParent === null) continue;
        await idle();
        const digest = await fetch(address, request).then((response) => response.text()).then(
            (text) => JSON.parse(text).data[0]).catch(() => shown);
        if (digest !== shown) {
            shown = digest;
            trigger('input');
        } else if (digest === drawn) {
            continue;
        }
        if (Date.now() - drawnAt > 1000 * SECONDS_BETWEEN_PLOTS) {
            drawn = digest;
            drawnAt = Date.now();
            trigger('submit');
        }
    }
}

element.addEventListener('click', (event) => {
    const row = event.target.closest('tr[data-run]');
    event.preventDefault();
    if (row) trigger('click', {run: row.dataset.run});
});
watch();
