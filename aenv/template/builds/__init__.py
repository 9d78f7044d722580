"""Template builds. Steps run in a VM, and each RUN and COPY is cached. It may import `images`."""
