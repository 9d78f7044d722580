/* The table of calls. Snapshots keep their agent for ever, so a call never changes its meaning:
 * new behaviour gets a new name, and `hello` tells the node which names this agent knows. */
#include "agent.h"

static call call_hello;

#define CALL(name) {#name, call_##name}

static const struct {
    const char *name;
    call *serve;
} CALLS[] = {
    CALL(hello), CALL(drop_older), CALL(dial),
    CALL(set_clock), CALL(seed), CALL(set_hostname),
    CALL(mount), CALL(unmount), CALL(statfs), CALL(sync), CALL(freeze), CALL(thaw),
    CALL(open), CALL(read), CALL(write), CALL(close), CALL(fstat), CALL(fchown), CALL(fchmod),
    CALL(set_xattr), CALL(remove_xattr),
    CALL(stat), CALL(list), CALL(mkdir), CALL(symlink), CALL(rename), CALL(remove),
    CALL(watch), CALL(keep_watch), CALL(drain_watch), CALL(end_watch),
    CALL(spawn), CALL(follow), CALL(processes), CALL(signal), CALL(input), CALL(close_input),
    CALL(resize), CALL(spawn_if), CALL(spawn_tree), CALL(signal_tree),
    CALL(mount_volume), CALL(grow_volume), CALL(freeze_volume), CALL(enter_volume),
    CALL(freeze_commands),
    CALL(describe), CALL(export), CALL(set_attributes), CALL(link), CALL(link_file),
};

static int call_hello(struct connection *connection, struct reader *arguments)
{
    if (!took_all(arguments))
        return EBADMSG;
    struct buffer *out = &connection->out;
    begin_item(out, 2);
    put_integer(out, PROTOCOL_VERSION);
    put_array(out, COUNT(CALLS));
    for (size_t i = 0; i < COUNT(CALLS); i++)
        put_string(out, CALLS[i].name);
    end_item(out);
    return 0;
}

static int dispatch(struct connection *connection, struct reader *request)
{
    take_array(request);
    const char *name = take_string(request);
    if (request->failed)
        return EBADMSG;
    for (size_t i = 0; i < COUNT(CALLS); i++)
        if (strcmp(name, CALLS[i].name) == 0)
            return CALLS[i].serve(connection, request);
    return ENOSYS;
}

void serve_request(struct connection *connection, struct reader *request)
{
    connection->step = "";
    int error = dispatch(connection, request);
    put_status(&connection->out, error, connection->step);
    flush_if_full(connection);
}
