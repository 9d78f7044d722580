// A smoke test of the JavaScript SDK, which finds its node by the usual variables.
import assert from 'node:assert/strict'
import { createRequire } from 'node:module'

const { Sandbox, TimeoutError } = createRequire(import.meta.url)('e2b')
const timeoutMs = 1000 * process.argv[2]
const metadata = JSON.parse(process.argv[3])
const hour = { timeoutMs: 3_600_000 }

const sandbox = await Sandbox.create({ ...hour, metadata, envs: { GREETING: 'hello' } })
const greeting = await sandbox.commands.run('echo $GREETING $USER', { timeoutMs })
assert.equal(greeting.stdout, 'hello user\n')
const path = 'a b/é%20"\\.txt'
await sandbox.files.write([{ path, data: 'text' }, { path: 'other', data: '' }])
assert.equal(await (await fetch(await sandbox.downloadUrl(path))).text(), 'text')
assert.equal((await sandbox.getMetrics())[0].cpuCount, Number(process.argv[4]))
await sandbox.updateNetwork({ denyOut: ['0.0.0.0/0'] })

assert.ok(await sandbox.pause())
assert.ok(!(await sandbox.isRunning()))
const info = await sandbox.getInfo()
assert.deepEqual([info.metadata, info.network.denyOut], [metadata, ['0.0.0.0/0']])
const query = { metadata, state: ['paused'], template: 'base', startedAfter: info.startedAt }
const listed = await Sandbox.list({ query }).nextItems()
assert.deepEqual(listed.map((each) => each.sandboxId), [sandbox.sandboxId])
await sandbox.connect(hour)

const [child] = await sandbox.fork(hour)
const pages = Sandbox.list({ query: { metadata }, limit: 1, order: 'asc' })
for (const each of [sandbox, child]) {
  assert.equal((await pages.nextItems())[0].sandboxId, each.sandboxId)
}
assert.ok(!pages.hasNext)
const stream = await child.commands.run('sleep 9999', { background: true, timeoutMs: 0 })
const ended = assert.rejects(stream.wait(), TimeoutError)
assert.ok(await child.kill())
await ended

const { snapshotId } = await sandbox.createSnapshot({ name: 'smoke/javascript' })
const restored = await Sandbox.create(snapshotId, hour)
assert.equal(await restored.files.read(path), 'text')
assert.ok(await Sandbox.deleteSnapshot(snapshotId))
await Promise.all([sandbox.kill(), restored.kill()])
console.log('done')
