import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker, type NotebookPanel } from '@jupyterlab/notebook';
import { IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { ISettingRegistry } from '@jupyterlab/settingregistry';

import { rendererFactory } from './card';
import { addToggleCommand } from './commands';
import { NotebookWatcher } from './notebook';
import { Settings } from './settings';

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
