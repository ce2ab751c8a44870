"""What the servers have done, by their own counts."""


def commands(deployment):
    return sum(db.info("stats")["total_commands_processed"] for db in deployment.clients())


def bytes_read(deployment):
    return sum(db.info("stats")["total_net_output_bytes"] for db in deployment.clients())
