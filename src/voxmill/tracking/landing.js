// This runs in the browser before MLflow's UI, which keeps all its preferences in the browser's local storage.

// Show the runs in place of MLflow's first page, which is about language models. `views` holds the saved view of each
// experiment, by its id.
function landOnRuns(route, views) {
  // The part of an address after "#" never reaches a server, so only the page can tell that none was given.
  if (!location.hash) history.replaceState(null, "", route);

  setDefault("mlflow.workflowType_v1", "machine_learning");
  // Otherwise a chat with a language model opens, and takes a quarter of the window.
  setDefault("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", true);

  // A view that a link names is lost at the next reload, so it becomes the user's own. Their changes to it stay until
  // the experiment gets other columns.
  for (const [experiment, view] of Object.entries(views)) {
    const applied = `voxmill.appliedView.${experiment}`;
    if (localStorage.getItem(applied) === view) continue;
    const key = `MLflowLocalStorage-1.1-ExperimentPage-${JSON.stringify([experiment])}-ReactComponentState`;
    localStorage.setItem(key, JSON.parse(view).state);
    localStorage.setItem(applied, view);
  }
}

function setDefault(key, value) {
  if (localStorage.getItem(key) === null) localStorage.setItem(key, JSON.stringify(value));
}
