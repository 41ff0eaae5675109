/**
 * nbsafe's extension for JupyterLab and Notebook 7. It runs in the browser, and nbsafe works without it.
 *
 *     card        shows a diagnostic among a cell's outputs; `diagnostic` reads one, and `provenance` knows if it is live
 *     fixbutton   the card's button; `fix` does its work, on the cells that `plan` picks
 *     watchers    follow each notebook, and draw a cell's `squiggles` and `badge`
 *     toggle      the command that adds or removes the `marker`
 *     kernel      the messages to the kernel
 */

import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker, type NotebookPanel } from '@jupyterlab/notebook';
import { IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { ISettingRegistry } from '@jupyterlab/settingregistry';

import { rendererFactory } from './card';
import { Settings } from './settings';
import { addToggleCommand } from './toggle';
import { NotebookWatcher } from './watchers';

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'nbsafe:plugin',
  description: "Shows nbsafe's warnings in the notebook, with a one-click fix.",
  autoStart: true,
  requires: [IRenderMimeRegistry, INotebookTracker],
  optional: [ISettingRegistry, ICommandPalette],
  activate(
    app,
    rendermime: IRenderMimeRegistry,
    tracker: INotebookTracker,
    registry: ISettingRegistry | null,
    palette: ICommandPalette | null
  ) {
    const settings = new Settings();
    registry?.load(plugin.id).then(stored => settings.follow(stored), console.error);

    // For consoles, where there is no cell to mark. Each notebook replaces it with a factory of its own.
    rendermime.addFactory(rendererFactory(null));
    app.docRegistry.addWidgetExtension('Notebook', {
      createNew: (panel: NotebookPanel) => new NotebookWatcher(panel, tracker, settings)
    });
    addToggleCommand(app.commands, tracker, settings, palette);
  }
};

export default plugin;
