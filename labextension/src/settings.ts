import type { ISettingRegistry } from '@jupyterlab/settingregistry';
import { Signal } from '@lumino/signaling';

import { MAGIC } from './marker';

/** The values of schema/plugin.json. The defaults here hold until the user's have loaded. */
export class Settings {
  readonly changed = new Signal<this, void>(this);
  values = { underline: true, showPortableMark: true, alwaysAsk: false, marker: MAGIC };

  follow(stored: ISettingRegistry.ISettings): void {
    const update = () => {
      this.values = { ...this.values, ...stored.composite };
      this.changed.emit();
    };
    stored.changed.connect(update);
    update();
  }
}
