// Start a web server in a sandbox, fork it, and let each copy serve a page of its own.
// Run `eval "$(aenv env)"` first, and then `npm install && npm start` in this folder.
import { Sandbox } from 'e2b'

async function page(sandbox: Sandbox): Promise<string> {
  const curl = 'curl --silent --retry 60 --retry-delay 1 --retry-connrefused 127.0.0.1:8080'
  return (await sandbox.commands.run(curl)).stdout
}

const original = await Sandbox.create()
const sandboxes = [original]
try {
  await original.files.write('index.html', 'the first page')
  const server = await original.commands.run('python -m http.server 8080 &>server.log', {
    background: true,
    timeoutMs: 0,
  })
  await server.disconnect()
  console.log('the original serves', await page(original))

  // The fork has the same files, and the same server, still running.
  const [fork] = await original.fork()
  if (fork instanceof Error) throw fork
  sandboxes.push(fork)
  await fork.files.write('index.html', 'a page of its own')
  console.log('the fork serves', await page(fork))

  // A paused sandbox holds no process and no RAM, and goes on where it stopped.
  await original.pause()
  await original.connect()
  console.log('after a pause, the original still serves', await page(original))
} finally {
  await Promise.all(sandboxes.map((sandbox) => sandbox.kill()))
}
