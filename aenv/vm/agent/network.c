/* Sets up the guest's two links. The addresses are those of aenv/vm/network/nics.py. */
#include "agent.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <net/route.h>
#include <netinet/ether.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/ioctl.h>

#include <linux/rtnetlink.h>

#define NETMASK "255.255.255.252"
enum { AGENT_PORT = 49983, BACKLOG = 4096 };

struct link {
    const char *name, *host_mac, *host_address, *guest_mac, *guest_address;
};

static const struct link WORKLOAD = {
    "eth0", "02:ae:00:00:00:01", "169.254.0.1", "02:ae:00:00:00:02", "169.254.0.2",
};
static const struct link AGENT = {
    "agent0", "02:ae:00:00:01:01", "169.254.1.1", "02:ae:00:00:01:02", "169.254.1.2",
};

static const struct {
    const char *path, *value;
} AGENT_SETTINGS[] = {
    {"/proc/sys/net/ipv6/conf/default/disable_ipv6", "1"},
    /* After a restore the node may reuse the port of a connection that the guest remembers. So
     * remember no closed ones, and answer at once for an open one: the node then resets it. */
    {"/proc/sys/net/ipv4/tcp_max_tw_buckets", "0"},
    {"/proc/sys/net/ipv4/tcp_invalid_ratelimit", "0"},
    /* A stopped VM looks like a congested path. Learn nothing from it. */
    {"/proc/sys/net/ipv4/tcp_no_metrics_save", "1"},
    {"/proc/sys/net/ipv4/tcp_slow_start_after_idle", "0"},
    {"/proc/sys/net/ipv4/tcp_autocorking", "0"},
    /* What a stalled stream can pin of the guest's RAM. */
    {"/proc/sys/net/ipv4/tcp_rmem", "4096 131072 1048576"},
    {"/proc/sys/net/ipv4/tcp_wmem", "4096 65536 1048576"},
};

/* Configures the calling thread's current network namespace. */
static void net_ioctl(unsigned long operation, void *argument, const char *what)
{
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    require(fd >= 0 && ioctl(fd, operation, argument) == 0, what);
    close(fd);
}

static struct sockaddr ipv4(const char *address, uint16_t port)
{
    union {
        struct sockaddr_in specific;
        struct sockaddr generic;
    } both = {{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(address)}}};
    return both.generic;
}

static struct ifreq request_for(const char *name)
{
    struct ifreq request = {0};
    strncpy(request.ifr_name, name, IFNAMSIZ - 1);
    return request;
}

/* Gives the link its name, and returns its index. */
static int rename_link(const struct link *link)
{
    struct if_nameindex *all = if_nameindex();
    require(all, "list the links");
    int index = 0;
    for (struct if_nameindex *each = all; each->if_name && !index; each++) {
        struct ifreq request = request_for(each->if_name);
        net_ioctl(SIOCGIFHWADDR, &request, "read a MAC address");
        if (memcmp(request.ifr_hwaddr.sa_data, ether_aton(link->guest_mac), ETH_ALEN) != 0)
            continue;
        strncpy(request.ifr_newname, link->name, IFNAMSIZ - 1);
        net_ioctl(SIOCSIFNAME, &request, "rename a link");
        index = each->if_index;
    }
    if_freenameindex(all);
    errno = ENODEV;
    require(index, link->guest_mac);
    return index;
}

static void bring_up(const char *name)
{
    struct ifreq request = request_for(name);
    net_ioctl(SIOCGIFFLAGS, &request, name);
    request.ifr_flags |= IFF_UP;
    net_ioctl(SIOCSIFFLAGS, &request, name);
}

static void configure(const struct link *link)
{
    struct ifreq request = request_for(link->name);
    request.ifr_addr = ipv4(link->guest_address, 0);
    net_ioctl(SIOCSIFADDR, &request, "set an address");
    request.ifr_netmask = ipv4(NETMASK, 0);
    net_ioctl(SIOCSIFNETMASK, &request, "set a netmask");
    bring_up(link->name);

    struct arpreq neighbour = {
        .arp_pa = ipv4(link->host_address, 0),
        .arp_ha.sa_family = ARPHRD_ETHER,
        .arp_flags = ATF_PERM | ATF_COM,
    };
    memcpy(neighbour.arp_ha.sa_data, ether_aton(link->host_mac), ETH_ALEN);
    strncpy(neighbour.arp_dev, link->name, sizeof neighbour.arp_dev - 1);
    net_ioctl(SIOCSARP, &neighbour, "add a neighbour");
}

static void move_link(int index, int namespace)
{
    struct {
        struct nlmsghdr header;
        struct ifinfomsg link;
        struct rtattr attribute;
        int namespace;
    } request = {
        {.nlmsg_len = sizeof request,
         .nlmsg_type = RTM_SETLINK,
         .nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK},
        {.ifi_index = index},
        {.rta_len = RTA_LENGTH(sizeof namespace), .rta_type = IFLA_NET_NS_FD},
        namespace,
    };
    struct {
        struct nlmsghdr header;
        struct nlmsgerr status;
    } reply;
    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    require(send(fd, &request, sizeof request, 0) > 0 && recv(fd, &reply, sizeof reply, 0) > 0,
            "talk to netlink");
    errno = -reply.status.error;
    require(errno == 0, "move a link");
    close(fd);
}

static void set_up_workload(void)
{
    rename_link(&WORKLOAD);
    write_setting("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    bring_up("lo");
    configure(&WORKLOAD);
    struct rtentry route = {
        .rt_dst = ipv4("0.0.0.0", 0),
        .rt_genmask = ipv4("0.0.0.0", 0),
        .rt_gateway = ipv4(WORKLOAD.host_address, 0),
        .rt_flags = RTF_UP | RTF_GATEWAY,
    };
    net_ioctl(SIOCADDRT, &route, "add the default route");
}

static int listen_for_node(void)
{
    struct sockaddr address = ipv4("0.0.0.0", AGENT_PORT);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    /* Accepted sockets inherit this. */
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    require(bind(fd, &address, sizeof address) == 0 && listen(fd, BACKLOG) == 0, "listen");
    return fd;
}

static int current_namespace(void)
{
    int fd = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    require(fd >= 0, "open the network namespace");
    return fd;
}

static void enter(int namespace)
{
    require(setns(namespace, CLONE_NEWNET) == 0, "enter a network namespace");
}

/* Sets up both links, and returns the agent's listener. No thread is in its namespace and no path
 * names that, so the guest's addresses, routes and firewall cannot affect it. */
int set_up_network(void)
{
    int shared = current_namespace();
    require(unshare(CLONE_NEWNET) == 0, "make a network namespace");
    int private = current_namespace();
    for (size_t i = 0; i < COUNT(AGENT_SETTINGS); i++)
        write_setting(AGENT_SETTINGS[i].path, AGENT_SETTINGS[i].value);
    int listener = listen_for_node();

    enter(shared);
    move_link(rename_link(&AGENT), private);
    set_up_workload();
    enter(private);
    configure(&AGENT);
    enter(shared);
    close(private);
    close(shared);
    return listener;
}
