rosbag2_bagfile_information:
  version: 5
  storage_identifier: mcap
  starting_time:
    nanoseconds_since_epoch: 1799505464950187755
  duration:
    nanoseconds: 3541158214
  message_count: 1703
  topics_with_message_count:
  - topic_metadata:
      name: /chronos/health
      type: chronos_msgs/msg/StreamHealth
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 412
  - topic_metadata:
      name: /chronos/chunks
      type: chronos_msgs/msg/ActionChunk
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 36
  - topic_metadata:
      name: /chronos/reports
      type: chronos_msgs/msg/ChunkReport
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 36
  - topic_metadata:
      name: /policy_server/status
      type: chronos_msgs/msg/ServerStatus
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 69
  - topic_metadata:
      name: /executor/status
      type: chronos_msgs/msg/ExecutorStatus
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 74
  - topic_metadata:
      name: /flight/wrench/wrench
      type: geometry_msgs/msg/WrenchStamped
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 355
  - topic_metadata:
      name: /executor/motion
      type: chronos_msgs/msg/MotionTrace
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 59
  - topic_metadata:
      name: /flight/arm/target
      type: geometry_msgs/msg/PoseStamped
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 286
  - topic_metadata:
      name: /flight/arm/measured
      type: geometry_msgs/msg/PoseStamped
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 263
  - topic_metadata:
      name: /chronos/inputs
      type: chronos_msgs/msg/ModelInput
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 28
  - topic_metadata:
      name: /flight/camera/image
      type: sensor_msgs/msg/Image
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 27
  - topic_metadata:
      name: /flight/arm/gripper_target
      type: std_msgs/msg/Float64
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 58
  compression_format: ''
  compression_mode: ''
  relative_file_paths:
  - flight_0.mcap
  files:
  - path: flight_0.mcap
    starting_time:
      nanoseconds_since_epoch: 1799505464950187755
    duration:
      nanoseconds: 3541158214
    message_count: 1703
