// The whole Volume API of the JavaScript SDK, which finds its node by the usual variables.
import assert from 'node:assert/strict'
import { createRequire } from 'node:module'

const { Sandbox, Volume } = createRequire(import.meta.url)('e2b')
const timeoutMs = 1000 * process.argv[2]
const path = '/a b/é%20+"\\.txt'

const name = `sdk-${Date.now()}`
const created = await Volume.create(name)
assert.ok((await Volume.list()).some((each) => each.name === name))
assert.equal((await Volume.getInfo(created.volumeId)).token, created.token)
const volume = await Volume.connect(created.volumeId)
assert.deepEqual(await volume.list('/'), [])

let entry = await volume.writeFile(path, '', { mode: 0o600 })
assert.deepEqual([entry.path, entry.type, entry.size, entry.uid], [path, 'file', 0, 1000])
assert.ok(Math.abs(entry.mtime - Date.now()) < timeoutMs)
assert.equal(await volume.readFile(path), '')
entry = await volume.writeFile(path, new Blob(['n', 'ew']).stream(), { force: true })
assert.equal(entry.mode, 0o600)
for (const format of ['text', 'bytes', 'blob', 'stream']) {
  assert.equal(await new Response(await volume.readFile(path, { format })).text(), 'new')
}
await assert.rejects(volume.writeFile('../x', new Blob([new Uint8Array(8 << 20)])), /leaves the/)
entry = await volume.makeDir('x/y', { uid: 5, gid: 6, mode: 0o770, force: true })
assert.deepEqual([entry.name, entry.type, entry.uid, entry.gid], ['y', 'directory', 5, 6])
assert.equal((await volume.updateMetadata('x/y', { uid: 0 })).mode, 0o770)
assert.equal((await volume.getInfo('x/y')).uid, 0)
const listed = await volume.list('/', { depth: 2 })
assert.deepEqual(listed.map((each) => each.path), ['/a b', path, '/x', '/x/y'])
await volume.remove('/x')
assert.deepEqual([await volume.exists('/x'), await volume.exists(path)], [false, true])
await assert.rejects(volume.readFile('/x'), /not found/)

const sandbox = await Sandbox.create({ volumeMounts: { '/data': volume } })
await sandbox.commands.run('cat /data/a*/* > /data/copy', { timeoutMs })
const [mount] = (await sandbox.getInfo()).volumeMounts
assert.deepEqual([mount.name, mount.path], [name, '/data'])
await sandbox.kill()
assert.equal(await volume.readFile('copy'), 'new')
assert.ok(await Volume.destroy(volume.volumeId))
assert.ok(!(await Volume.destroy(volume.volumeId)))
console.log('done')
