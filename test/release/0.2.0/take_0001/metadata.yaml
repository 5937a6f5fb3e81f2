rosbag2_bagfile_information:
  version: 5
  storage_identifier: mcap
  starting_time:
    nanoseconds_since_epoch: 1799505465404466826
  duration:
    nanoseconds: 2800234388
  message_count: 1219
  topics_with_message_count:
  - topic_metadata:
      name: /chronos/markers
      type: std_msgs/msg/String
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 2
  - topic_metadata:
      name: /current_pose
      type: geometry_msgs/msg/PoseStamped
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 280
  - topic_metadata:
      name: /joint_states
      type: sensor_msgs/msg/JointState
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 280
  - topic_metadata:
      name: /wrench
      type: geometry_msgs/msg/WrenchStamped
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 280
  - topic_metadata:
      name: /target_pose
      type: geometry_msgs/msg/PoseStamped
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 280
  - topic_metadata:
      name: /target_gripper
      type: std_msgs/msg/Float64
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 11
  - topic_metadata:
      name: /executor/motion
      type: chronos_msgs/msg/MotionTrace
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 58
  - topic_metadata:
      name: /camera/image_raw
      type: sensor_msgs/msg/Image
      serialization_format: cdr
      offered_qos_profiles: ''
    message_count: 28
  compression_format: ''
  compression_mode: ''
  relative_file_paths:
  - take_0001_0.mcap
  files:
  - path: take_0001_0.mcap
    starting_time:
      nanoseconds_since_epoch: 1799505465404466826
    duration:
      nanoseconds: 2800234388
    message_count: 1219
